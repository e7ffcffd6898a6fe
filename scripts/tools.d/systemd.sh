# shellcheck shell=bash
# The reference for how a unit is read.
system systemd systemd=usr/lib/systemd/systemd systemctl=usr/bin/systemctl
