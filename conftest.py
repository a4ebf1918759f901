"""Lets `pytest -m gpu` run on a machine that lacks the libraries for tables, plots and proteins.

pytest imports every test file before it looks at markers. So with `-m gpu`, a file or a test that
needs a library which is not installed is skipped. In any other run it is an error, as usual.
"""

import pytest


def _skip_if_a_library_is_missing(config, error):
    if config.getoption("markexpr").split()[:1] != ["gpu"]:
        return
    while error is not None:
        library = isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0]
        if library and not (config.rootpath / library).is_dir():
            pytest.skip(f"{library} is not installed", allow_module_level=True)
        error = error.__cause__


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_a_library_is_missing(self.config, error)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ImportError as error:
        _skip_if_a_library_is_missing(item.config, error)
        raise
