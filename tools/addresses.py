"""Where the course is published, worked out from the repository's public address."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

ROOT = Path(__file__).resolve().parents[1]
COLAB_BRANCH = "colab"
FIRST_LESSON = "00_start_here"
_EXAMPLE = "https://github.com/OWNER/NAME"


@dataclass(frozen=True)
class Repository:
    host: str  # with its port, if that is not the usual one
    path: str

    @classmethod
    def parse(cls, remote: str) -> "Repository":
        """`remote` is in any form that git takes. Raises ValueError if it is not public."""
        address = urlsplit(remote if "://" in remote else "ssh://" + remote.replace(":", "/", 1))
        # The host and the path alone: a remote may carry a user name and a token.
        host, path = address.hostname or "", address.path.strip("/").removesuffix(".git")
        if not re.fullmatch(r"([\w-]+\.)+[a-z][\w-]+", host) or not path or ":" not in remote:
            raise ValueError(f"This is not a public address, such as {_EXAMPLE}.")
        if host in ("github.com", "www.github.com", "ssh.github.com"):
            if not re.fullmatch(r"[\w-]+/[\w.-]+", path):
                raise ValueError(f"A repository's address on GitHub is {_EXAMPLE}, and no more.")
            return cls("github.com", path)
        port = f":{address.port}" if address.port and address.scheme == "https" else ""
        return cls(host + port, path)

    @property
    def clone_url(self) -> str:
        return f"https://{self.host}/{quote(self.path)}.git"

    def binder_url(self, lesson: str = FIRST_LESSON, ref: str = "HEAD") -> str:
        if self.host == "github.com":
            repository = f"gh/{quote(self.path)}"
        elif self.host == "gitlab.com":
            repository = f"gl/{quote(self.path, safe='')}"
        else:
            repository = f"git/{quote(self.clone_url, safe='')}"
        page = quote(f"lab/tree/my-lessons/{lesson}.ipynb", safe="")
        return f"https://mybinder.org/v2/{repository}/{quote(ref, safe='')}?urlpath={page}"

    def colab_url(self, lesson: str = FIRST_LESSON) -> str | None:
        """None off GitHub, the only host from which Colab opens a notebook."""
        if self.host != "github.com":
            return None
        notebook = f"{quote(self.path)}/blob/{COLAB_BRANCH}/{lesson}.ipynb"
        return f"https://colab.research.google.com/github/{notebook}"

    def site_url(self, page: str = "") -> str | None:
        """None off GitHub, since only its workflow publishes the site."""
        if self.host != "github.com":
            return None
        owner, _, name = self.path.partition("/")
        host = f"{owner.lower()}.github.io"
        return f"https://{host}/{'' if name.lower() == host else quote(name) + '/'}{page}"


def remote_address(name: str = "origin") -> str:
    """Empty if there is no such remote."""
    if not shutil.which("git"):
        return ""
    command = ["git", "config", "--get", f"remote.{name}.url"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def public_repository() -> Repository | None:
    """That of AUTOGRAD_CLINIC_REPOSITORY, or else of `origin`. None until there is one."""
    try:
        return Repository.parse(os.environ.get("AUTOGRAD_CLINIC_REPOSITORY") or remote_address())
    except ValueError:
        return None
