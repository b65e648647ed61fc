import os
import shutil
import subprocess
import sys

import pytest

from tools.addresses import ROOT, Repository
from tools.binder_badge import published


@pytest.fixture(scope="session")
def site(tmp_path_factory, needs_browser):
    """The whole site, built from a copy of the repository that has been published."""
    pytest.importorskip("myst_nb", reason="needs the docs extra")
    address, copy = "https://github.com/OWNER/NAME", tmp_path_factory.mktemp("published")
    for folder in "data", "docs", "notebooks", "tools":
        shutil.copytree(ROOT / folder, copy / folder)
    for path in filter(os.path.isfile, ROOT.glob("[!.]*")):
        shutil.copy(path, copy)
    readme = published((ROOT / "README.md").read_text("utf-8"), Repository.parse(address))
    (copy / "README.md").write_text(readme, "utf-8")
    environment = {**os.environ, "AUTOGRAD_CLINIC_REPOSITORY": address}
    subprocess.run(
        [sys.executable, "-m", "tools.build_site"], cwd=copy, env=environment, check=True
    )
    return copy / "build" / "site"
