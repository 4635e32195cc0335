# From the top of a clone:
#   docker build -f docs/examples/Dockerfile -t registry.example.com/ckptbench:3.0 .
#   docker push registry.example.com/ckptbench:3.0
# To measure your own build of torch, start from your training image instead.
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /source/
COPY ckptbench /source/ckptbench
COPY workloads /source/workloads
# Frameworks such as DCP reach buckets through s3fs, gcsfs and adlfs.
RUN pip install --no-cache-dir '/source[safetensors,s3fs,gcsfs,adlfs]' \
    && useradd --create-home --uid 1000 bench
USER 1000
WORKDIR /home/bench
ENTRYPOINT ["ckptbench"]
