# shellcheck shell=bash
# What the tests of `doctor` run: both ends of ssh, and a journal's writer and reader.
debian bookworm openssh-server sshd=usr/sbin/sshd
system openssh-client ssh=usr/bin/ssh ssh-keygen=usr/bin/ssh-keygen
system systemd journalctl=usr/bin/journalctl
debian native 'systemd-journal-remote libsystemd-shared' systemd-journal-remote=usr/lib/systemd/systemd-journal-remote
