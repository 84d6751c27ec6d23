# Keeps a node's daemons running, as systemd would.
# shellcheck shell=bash

# A daemon may give up while another that it needs is still starting, as the kubelet does with containerd.
keep_started() { # NAME CMD...
  while :; do
    "${@:2}" >>"$LOGS/$1" 2>&1 &
    if is_cluster_init 1; then echo $! >"$STATE/$1.pid"; fi # for tests, to which a worker's ids mean others
    wait $! || true
    sleep 1
  done &
}
