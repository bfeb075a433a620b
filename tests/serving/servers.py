"""Real servers on loopback: `embedloom serve`, and MinIO for S3."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from embedloom.cli import main
from tests import processes

SECRET = "made-up-secret-key"
MINIO = shutil.which("minio", path=f"{processes.ROOT / '.venv/servers/bin'}:{os.environ['PATH']}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.02)
    return result


class Client:
    """One connection, which is kept open."""

    def __init__(self, port, headers=None):
        self.port, self.headers = port, headers or {}
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def send(self, path, body=None, headers=None):
        """Gives the status, and the answer as JSON if it is that."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        self.connection.request(method, path, body, self.headers | (headers or {}))
        answer = self.connection.getresponse()
        is_json = answer.getheader("content-type") == "application/json"
        return answer.status, json.loads(answer.read()) if is_json else answer.read().decode()

    def ok(self, path, body=None):
        status, answer = self.send(path, body)
        assert status == 200, answer
        return answer

    def answers(self, path):
        try:
            return self.send(path)[0] == 200
        except ConnectionError:
            self.connection.close()
            return False

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ok("/metrics"))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"embedloom_{name}" and labels.items() <= sample.labels.items()
        )


@contextlib.contextmanager
def serving(log, *arguments):
    """Gives a `Client` of a new server, which also has its `process`."""
    client = Client(free_port())
    arguments = ["serve", *map(str, arguments), "--port", str(client.port)]
    with processes.started(_run, dict(os.environ), log, arguments) as client.process:
        wait_until(lambda: client.answers("/v2/health/ready") or not client.process.is_alive())
        assert client.process.is_alive(), log.read_text()
        yield client


def _run(environment, log, arguments):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    main(arguments)


class S3Server:
    """MinIO with one bucket. It can be killed and started again on the same port and files."""

    def __init__(self, folder: Path):
        self.folder, self.port = folder, free_port()
        (folder / "data/models").mkdir(parents=True)
        self.environment = {
            "AWS_ACCESS_KEY_ID": "made-up-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "EMBEDLOOM_CACHE": str(folder / "cache"),
        }

    def start(self):
        settings = {"ROOT_USER": "made-up-key", "ROOT_PASSWORD": SECRET}
        settings |= {"UPDATE": "off", "BROWSER": "off"}  # It contacts no other host.
        self.process = subprocess.Popen(
            [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"],
            cwd=self.folder,
            env={"HOME": str(self.folder)} | {f"MINIO_{k}": v for k, v in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        client = Client(self.port)
        wait_until(lambda: client.answers("/minio/health/cluster"))

    def kill(self):
        self.process.kill()
        self.process.wait()
