# After `make lock`:
#   docker build -t groundrod .
#   docker run --gpus all --shm-size=8g --stop-timeout 120 -v "$PWD/data:/project/data" \
#     -v "$PWD/runs:/project/runs" groundrod train CONFIG key=value
#
# --shm-size: Docker's /dev/shm has 64 MB. Each loader worker needs 256 MB of it, beside Hogwild's
# weights and any dataset that is a tensor. In Kubernetes, mount an emptyDir with medium: Memory.
# --stop-timeout: after SIGTERM the run saves and uploads, for which Docker allows only 10 s.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim

# tini passes signals on and reaps ended workers. torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /project
# The packages come first, so that an edit of the code doesn't install them again. PyPI's torch
# brings its CUDA libraries. EXTRAS names optional ones, such as s3 for run.remote.
ARG EXTRAS=s3
COPY pyproject.toml requirements.lock ./
RUN python -c "import sys, tomllib; it = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*it['dependencies'], *(p for e in sys.argv[1:] for p in it['optional-dependencies'][e]), sep='\n')" \
        ${EXTRAS} > /tmp/needed.txt \
    && pip install --no-cache-dir --constraint requirements.lock --requirement /tmp/needed.txt
COPY . .
RUN pip install --no-cache-dir --no-deps --editable .

ENTRYPOINT ["tini", "--", "python", "-m", "groundrod"]
CMD ["doctor"]
