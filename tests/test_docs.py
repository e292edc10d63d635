import re

from helpers import ROOT

from diffusion_jax.config import default_config, fields_of
from diffusion_jax.training.resuming import FIXED


def test_the_config_page_has_each_field_its_default_and_whether_it_is_fixed():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8").split("## Fields")[1]
    rows = re.findall(r"^\| `(\S+)`( †)? \| `(.*?)` \|", page, re.MULTILINE)
    fields = fields_of(default_config()).items()
    assert rows == [(name, " †" * (name in FIXED), repr(value)) for name, value in fields]
