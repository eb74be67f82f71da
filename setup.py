"""Builds the library with its own makefile, and links it into the Python extension."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

TOOLS = ("autoreconf", "automake", "libtoolize", "pkg-config", "make")
BUNDLED = ["liburing-dev", "libjansson-dev", "libxxhash-dev", "libzstd-dev", "libdeflate-dev"]
# Of the last three only the headers are used: a URL loads the machine's own libraries.
PACKAGES = (
    f"build-essential autoconf automake libtool pkg-config python3-dev {' '.join(BUNDLED)} "
    "libcurl4-openssl-dev libssl-dev libexpat1-dev"
)


def cuda_folder():
    files = importlib.metadata.files("nvidia-cuda-runtime")
    return next(Path(file.locate()) for file in files if file.name == "cuda.h").parent.parent


def build_library(folder):
    """Returns the linker's arguments for it and for what it needs."""
    # Only the command needs libfuse.
    configure = [
        "./configure",
        "-q",
        f"--with-cuda={cuda_folder()}",
        "FUSE_CFLAGS= ",
        "FUSE_LIBS= ",
    ]
    for command in ["autoreconf", "-i"], configure, ["make", f"-j{os.cpu_count()}", "libcore.la"]:
        if not all(map(shutil.which, TOOLS)) or subprocess.call(command, cwd=folder):
            raise SystemExit(f"ckptfs did not build. On Debian or Ubuntu it needs: {PACKAGES}")
    needs = re.search(r"dependency_libs='(.*)'", (folder / "libcore.la").read_text())[1].split()
    return [str(folder / ".libs/libcore.a"), *needs]


class BuildExtension(build_ext):
    def build_extension(self, extension):
        # A copy leaves the checkout, and any build in it, as they are.
        self.run_command("egg_info")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file in self.get_finalized_command("egg_info").filelist.files:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder / file)
            extension.extra_link_args += build_library(folder)
            self.force = True
            super().build_extension(extension)


class BuildWheel(bdist_wheel):
    def egg2dist(self, egg_info, dist_info):
        """Adds the licences of the bundled libraries, as the system's packages give them."""
        super().egg2dist(egg_info, dist_info)
        folder = Path(dist_info, "licenses")
        folder.mkdir(exist_ok=True)
        for package in BUNDLED:
            text = Path("/usr/share/doc", package, "copyright")
            if text.exists():
                shutil.copy(text, folder / f"{package.removesuffix('-dev')}.txt")
            else:
                self.warn(f"{text} is missing: do not distribute this wheel without that licence")

    def run(self):
        """Bundles every library but libc, under names that clash with no other copy."""
        destination = self.dist_dir
        with tempfile.TemporaryDirectory() as self.dist_dir:
            super().run()
            (wheel,) = Path(self.dist_dir).glob("*.whl")
            subprocess.run(["auditwheel", "repair", "-w", destination, wheel], check=True)


setup(
    version=re.search(r"AC_INIT\(\[ckptfs\], \[(.*?)\]", Path("configure.ac").read_text())[1],
    cmdclass={"build_ext": BuildExtension, "bdist_wheel": BuildWheel},
    ext_modules=[
        Extension(
            "ckptfs._core",
            sorted(map(str, Path("src/python/core").glob("*.c"))),
            include_dirs=["src", "src/include"],
            extra_compile_args=["-fvisibility=hidden"],
            extra_link_args=["-pthread", "-Wl,--exclude-libs,ALL", "-Wl,--strip-debug"],
            py_limited_api=True,
        )
    ],
)
