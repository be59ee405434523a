"""Puts the import hook in site-packages, which pyproject.toml cannot express."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel omits the build directory and contains only the install directory.
        install = self.get_finalized_command("install")
        directory = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file("msaf_skip/plugin/msaf_skip_hook.pth", directory)


setup(cmdclass={"build_py": BuildWithHook})
