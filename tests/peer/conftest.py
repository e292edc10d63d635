import sys
import types

# PyPI's torchvision cannot register its operators with a CPU build of torch. No peer uses them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")
