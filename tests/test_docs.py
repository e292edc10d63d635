import re

from helpers import ROOT

from diffusion_jax.config import Config, flat_fields
from diffusion_jax.training.resuming import is_fixed


def test_the_config_page_has_each_field_its_default_and_whether_it_is_fixed():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8").split("## Fields")[1]
    rows = re.findall(r"^\| `(\S+)`( †)? \| `(.*?)` \|", page, re.MULTILINE)
    fields = flat_fields(Config()).items()
    assert rows == [(name, " †" * is_fixed(name), repr(value)) for name, value in fields]
