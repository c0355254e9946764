apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: afresh

# volume.yaml is left out, so that `kubectl delete -k` cannot delete the runs.
resources:
  - network-policy.yaml
  - rayjob.yaml
  - redis.yaml

images:
  - name: afresh
    newName: registry.example.com/afresh
    newTag: 0.1.0

configMapGenerator:
  - name: afresh-project
    files: [config.toml, train.sh]
    options:
      disableNameSuffixHash: true # kustomize would not rename the reference inside a RayJob
