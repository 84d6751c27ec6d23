# Installs the chart on the throwaway cluster, once the driver has provisioned its images.
# shellcheck shell=bash

create_namespace() {
  cluster_exec kubectl apply -f - >/dev/null <<YAML
apiVersion: v1
kind: Namespace
metadata:
  name: $NAMESPACE
  labels: {pod-security.kubernetes.io/enforce: restricted}
YAML
}

install_release() { # HELM ARG...
  local deployment=deployment/$RELEASE
  say "installing the chart"
  create_namespace
  # The tag never changes, so the annotation is what replaces the pod when the image does.
  cluster_exec helm upgrade --install "$RELEASE" "$ROOT/charts/mnist-operator" --namespace "$NAMESPACE" \
    --force-conflicts --set "image.registry=$IMAGE_REGISTRY,image.tag=$IMAGE_TAG" \
    --set-string "podAnnotations.training\.mnist\.dev/image-id=$OPERATOR_IMAGE_ID" "$@" >/dev/null
  if ! cluster_exec kubectl rollout status --namespace "$NAMESPACE" "$deployment" --timeout 90s >/dev/null; then
    cluster_exec kubectl get pods --namespace "$NAMESPACE" >&2
    cluster_exec kubectl logs --namespace "$NAMESPACE" "$deployment" --tail 30 >&2 || true
    die "the operator did not become ready: its pod and last log lines are above"
  fi
  cluster_exec kubectl wait --for=condition=Established crd/mnisttrainings.training.mnist.dev >/dev/null
}
