# shellcheck shell=bash
# The last release that runs on Debian 12's Python.
pypi 'ansible-core~=2.19.0' ansible-playbook
