"""Starts a real NDIF server on the CPU. `make test-ndif` builds it, and runs these tests in namespaces of their own.

The server listens on every interface, and parts of it look for cloud metadata, so it starts only where the network is
loopback alone. Its daemons end with the namespace of process ids, whose first process is pytest.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from tracelang.runtime.engines.remote.ndif import model_key

HERE = Path(__file__).parent
BIN = HERE.parents[1] / "build/ndif/bin"
HOST = "http://127.0.0.1:8001"
HOSTED = ("gpt2", "llama", "gemma2")
STORE, BUCKET = "http://127.0.0.1:9000", "ndif-results"
# Left to the server, two of its threads race to make the bucket, and the first job can fail.
MAKE_BUCKET = f"import boto3; boto3.client('s3', 'us-east-1', endpoint_url='{STORE}').create_bucket(Bucket='{BUCKET}')"


def settings(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    (home / "nnsight.yaml").write_text("APP: {PYMOUNT: false}")
    return {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "HOME": str(home),
        "PYTHONPATH": str(HERE),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "NNSIGHT_CONFIG": str(home / "nnsight.yaml"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": (user := secrets.token_hex(8)),
        "AWS_SECRET_ACCESS_KEY": (password := secrets.token_hex(16)),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": 1, "CPU": 16, "cuda_memory_bytes": 64 << 30}),
        "NDIF_HOST": HOST,
        "NDIF_HOME": str(home),
        "NDIF_RAY_TEMP_DIR": str(home / "ray"),
        "NDIF_RAY_ADDRESS": "ray://127.0.0.1:10001",
        "NDIF_REDIS_URL": "redis://127.0.0.1:6379",
        "NDIF_OBJECT_STORE_URL": STORE,
        "NDIF_OBJECT_STORE_BUCKET": BUCKET,
        "NDIF_OBJECT_STORE_ACCESS_KEY": user,
        "NDIF_OBJECT_STORE_SECRET_KEY": password,
        "NDIF_DEFAULT_MODEL_ACTOR_CLASS": "cpu_actor.CpuActor",
        "NDIF_DEFAULT_DTYPE": "float32",
        "NDIF_SANDBOX_POOL_SIZE": "1",
        "NDIF_MIN_NNSIGHT_VERSION": "0.8.0",
        "NDIF_AUTOSCALING_MAX_REPLICAS": "1",
    }


def wait_for(address, started, log):
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline and all(process.poll() is None for process in started):
        try:
            if httpx.get(address, timeout=30).status_code < 500:
                return
        except httpx.HTTPError:
            pass
        time.sleep(1)
    pytest.exit(f"{address} did not come up. See {log}.", 1)


@pytest.fixture(scope="session")
def server(models):
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() != 1:
        pytest.exit("The server may start only inside the namespaces of `make test-ndif`.", 1)
    home, log = Path(tempfile.mkdtemp()), BIN.parents[1] / "ndif.log"  # short, since Ray keeps sockets there
    (services,) = BIN.parent.glob("lib/python3.??/site-packages/ndif/services")
    store = ["weed", "server", f"-dir={home}", "-ip=127.0.0.1", "-s3", "-s3.port=9000", "-volume.port=8090"]
    store += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false"]
    with log.open("w") as output:
        options = {"env": settings(home), "cwd": home, "stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        commands = [["redis-server", "--bind", "127.0.0.1", "--save", ""], store, ["bash", services / "ray/start.sh"]]
        started = [subprocess.Popen(command, **options) for command in commands]
        try:
            wait_for(STORE, started, log)
            subprocess.run(["python", "-c", MAKE_BUCKET], check=True, timeout=300, **options)
            started.append(subprocess.Popen(["bash", services / "api/start.sh"], **options))
            wait_for(f"{HOST}/status", started, log)
            entries = [
                {"checkpoint": name, "model_key": model_key(str(models.folder(name)), "main"), "size_bytes": 1 << 20}
                for name in HOSTED
            ]
            (home / "models.yaml").write_text(json.dumps({"models": entries}))
            subprocess.run(["ndif", "deploy", "-f", home / "models.yaml"], check=True, timeout=900, **options)
            yield HOST
        finally:
            for process in started:
                process.terminate()
            shutil.rmtree(home, ignore_errors=True)
