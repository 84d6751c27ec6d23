# Moves a built image onto the native node. Only layers that the node lacks are copied.
# shellcheck shell=bash

node_ctr() { cluster_exec ctr --namespace k8s.io "$@"; }

loaded_digest() { node_ctr images list "name==$1" | awk 'NR == 2 {print $3}'; }

load_image() { # PART
  local name id digest layout=$IMAGES/tmp/layout
  name=$(image_name "$1") id=sha256:$(built_image_id "$1")
  digest=$(loaded_digest "$name")
  # An image's id is the digest of its configuration, which its manifest names.
  [[ -z $digest || $(node_ctr content get "$digest") != *"$id"* ]] || return 0
  say "loading the $1 image"
  rm -rf "$layout"
  logged "export-$1" export_missing_blobs "$name" "$layout"
  # Or the runtime may collect the old image's layers while the new one is unpacked on top of them.
  [[ -z $digest ]] || node_ctr images tag --force "$name" "$name-previous" >/dev/null
  logged "load-$1" import_layout "$name" "$layout"
  [[ -z $digest ]] || node_ctr images remove "$name-previous" >/dev/null
  rm -r "$layout"
  # While a slow disk writes gigabytes of layers, etcd can stall past its request timeout.
  sync --file-system "$CACHE/containerd"
  [[ -z $digest || $digest == "$(loaded_digest "$name")" ]] || forget_image "$digest"
}

# The runtime also lists an image under its id, which would keep its layers for good.
forget_image() { # DIGEST; pods that still run it keep their files
  local reference
  for reference in $(node_ctr images list --quiet "target.digest==$1"); do
    [[ $reference != sha256:* ]] || node_ctr images remove "$reference" >/dev/null
  done
}

# skopeo skips a blob that the layout already has, so links to the node's own stand in for them.
# buildah could export too, but always compresses, which takes minutes for torch.
export_missing_blobs() { # NAME LAYOUT
  local blobs=$2/blobs/sha256
  mkdir -p "$blobs" &&
    node_ctr content list --quiet | sed "s|^sha256:||" |
    (cd "$blobs" && xargs -I{} ln -s "$CACHE/containerd/io.containerd.content.v1.content/blobs/sha256/{}" .) &&
    unshare --mount skopeo copy --dest-oci-accept-uncompressed-layers \
      "containers-storage:[overlay@$IMAGES/store+$IMAGES/run]$1" "oci:$2:$1" &&
    find "$blobs" -type l -delete
}

import_layout() { # NAME LAYOUT; not a pipeline, as ctr may stop reading before tar's padding
  node_ctr images import --base-name "${1%:*}" - \
    < <(tar --create --directory "$2" --blocking-factor 2048 oci-layout index.json blobs)
}
