# Keeps a node's daemons running, as systemd would.
# shellcheck shell=bash

# A daemon may give up while another that it needs is still starting, as the kubelet does with containerd.
# A test can restart one by the id in NAME.pid, in the current folder.
keep_started() { # NAME CMD...
  while :; do
    "${@:2}" >>"$LOGS/$1" 2>&1 &
    echo $! >"$1.pid"
    wait $! || true
    sleep 1
  done &
}
