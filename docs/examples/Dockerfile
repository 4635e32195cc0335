# From the top of a clone: docker build -f docs/examples/Dockerfile -t ckptbench .
# To measure your own torch, build from your training image instead.
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /source/
COPY ckptbench /source/ckptbench
COPY workloads /source/workloads
RUN pip install --no-cache-dir '/source[safetensors]'
RUN useradd --create-home bench
USER bench
WORKDIR /home/bench
ENTRYPOINT ["ckptbench"]
