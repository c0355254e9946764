# Traffic out stays open, for the model hub and the autoscaler's calls to Kubernetes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: afresh-ray
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: afresh-ray
  policyTypes: [Ingress]
  ingress:
    # Ray and NCCL choose their ports at run time.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: afresh-ray
    # Ray's job API.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: afresh-submitter
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: afresh-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: afresh-redis
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: afresh-ray
      ports:
        - port: 6379
