# shellcheck shell=bash
system shellcheck shellcheck=usr/bin/shellcheck
pypi ruff==0.17.8 ruff
pypi mypy==2.5.0 mypy
# mypy reads its types, for scripts/conda_install.py.
pypi py-rattler==0.30.0
