# A master, two workers and a training job. From the repository's root:
#   docker compose -f docker/compose.yaml run --build job
name: sparknorm

x-node: &node
  image: sparknorm
  build:
    context: ..
    dockerfile: docker/Dockerfile
  volumes:
    - output:/work/output

services:
  master:
    <<: *node
    hostname: master
    command: [master, --host, master]
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/master/7077"]
      interval: 2s
      retries: 30

  worker:
    <<: *node
    command: [worker, "spark://master:7077", --cores, "1", --memory, 2g]
    deploy:
      replicas: 2
    depends_on:
      master:
        condition: service_healthy

  job:
    <<: *node
    command:
      - submit
      - --properties-file
      - conf/spark-standalone.conf
      - jobs/train.py
      - conf/digits_train.toml
    depends_on:
      - worker

volumes:
  output:
