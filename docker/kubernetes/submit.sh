#!/usr/bin/env bash
# submit.sh API_SERVER IMAGE: train on the digits in a Kubernetes cluster, from the repository's root.
# First push the image of docker/Dockerfile, and run: kubectl apply -f docker/kubernetes/resources.yaml
set -euo pipefail

exec spark-submit \
    --master "k8s://${1:?the API server, such as https://host:6443}" \
    --deploy-mode cluster \
    --properties-file conf/spark-kubernetes.conf \
    --conf "spark.kubernetes.container.image=${2:?the image}" \
    local:///work/jobs/train.py conf/digits_train.toml
