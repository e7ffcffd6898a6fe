# The tests of `doctor` run real kubeadm, sshd and journalctl.
TOOL_GROUPS += kube doctor
