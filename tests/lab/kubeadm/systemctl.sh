#!/bin/bash
# Stands in for systemd on a master. It answers kubeadm's calls about kubelet, and knows no other unit.
# `systemctl supervise` is the loop that keeps kubelet running while it is wanted.
set -u

wanted=/run/kubelet.wanted
pid_file=/run/kubelet.pid

supervise() {
    while sleep 0.2; do
        [[ -e $wanted && -e /var/lib/kubelet/config.yaml ]] || continue
        # shellcheck source=/dev/null
        . /var/lib/kubelet/kubeadm-flags.env
        # shellcheck disable=SC2086 # The variable holds several flags.
        kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
            --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml \
            ${KUBELET_KUBEADM_ARGS:-} >>/var/log/kubelet.log 2>&1 &
        echo $! >"$pid_file"
        wait $!
        rm -f "$pid_file"
    done
}

stop() {
    rm -f "$wanted"
    while [[ -e $pid_file ]]; do
        kill "$(<"$pid_file")" 2>/dev/null
        sleep 0.1
    done
}

case "${*%.service}" in
supervise) supervise ;;
daemon-reload | "status kubelet" | "is-enabled kubelet") ;;
"is-active kubelet") if [[ -e $wanted ]]; then echo active; else echo inactive && exit 3; fi ;;
"start kubelet" | "restart kubelet") stop; touch "$wanted" ;;
"stop kubelet") stop ;;
*) echo "Unit could not be found." >&2 && exit 4 ;;
esac
