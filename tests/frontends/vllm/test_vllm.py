"""Prefill and decode in two `vllm serve` processes, over the back end SENNIT."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

PATIENCE = 900
SHORT = "The three primary colours are red, yellow and"
LONG = "Rivers carry water from the hills to the sea, and towns grow along them. " * 14 + "In short, rivers"
FLAGS = """--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 1024 --max-num-seqs 4
    --max-num-batched-tokens 1024 --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.1
    --no-enable-prefix-caching --compilation-config {"custom_ops":["none"]}"""
VARIABLES = """VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_TARGET_DEVICE=cpu
    GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1
    VLLM_HOST_IP=127.0.0.1 VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1"""


class Server:
    def __init__(self, role, port, folder):
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
        transfer = {
            "kv_connector": "NixlConnector",
            "kv_role": role,
            "kv_load_failure_policy": "fail",
            "kv_connector_extra_config": {"backends": ["SENNIT"]},
        }
        words = [Path(sys.executable).with_name("vllm"), "serve", os.environ["MODEL"], *FLAGS.split()]
        variables = dict(word.split("=") for word in VARIABLES.split()) | {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 100),
            "VLLM_CACHE_ROOT": str(folder / "cache"),
            "PYTHONPATH": f"{Path(__file__).parent}:{folder}",
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*words, "--port", str(port), "--kv-transfer-config", json.dumps(transfer)],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/health", timeout=PATIENCE).raise_for_status()
            time.sleep(1)
        pytest.fail(self.log.read_text()[-8000:])

    def post(self, prompt, tokens, transfer=None):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "kv_transfer_params": transfer}
        return requests.post(f"{self.url}/v1/completions", json=body, timeout=PATIENCE)

    def prefill(self, prompt):
        answer = self.post(prompt, 1, {"do_remote_decode": True, "do_remote_prefill": False})
        return answer.json()["kv_transfer_params"]

    def tokens_from_peers(self):
        text = requests.get(f"{self.url}/metrics", timeout=PATIENCE).text
        return float(re.search(r"(?m)^vllm:external_prefix_cache_hits_total\S* (\S+)", text)[1])

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def serve(tmp_path):
    metadata = tmp_path / "cpu_kernels-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: cpu_kernels\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_kernels = cpu_kernels:install\n")
    with contextlib.ExitStack() as cleanup:

        def start(role, port):
            server = Server(role, port, tmp_path)
            cleanup.callback(server.kill)
            return server

        yield start


def compare(prefiller, decoder, prompt):
    undivided = prefiller.post(prompt, 12).json()
    before = decoder.tokens_from_peers()
    divided = decoder.post(prompt, 12, prefiller.prefill(prompt)).json()
    print(undivided["usage"]["prompt_tokens"], "tokens, then", repr(undivided["choices"][0]["text"]))
    assert divided["choices"][0]["text"] == undivided["choices"][0]["text"]
    assert decoder.tokens_from_peers() - before == undivided["usage"]["prompt_tokens"]


def test_prefill_and_decode_with_a_restart(serve):
    prefiller, decoder = serve("kv_producer", 8101), serve("kv_consumer", 8102)
    prefiller.wait()
    decoder.wait()
    compare(prefiller, decoder, SHORT)
    compare(prefiller, decoder, LONG)

    orphan = prefiller.prefill(LONG)
    prefiller.kill()
    assert decoder.post(LONG, 12, orphan).status_code == 500
    assert "sennit: lost peer " in decoder.log.read_text()

    prefiller = serve("kv_producer", 8103)
    prefiller.wait()
    compare(prefiller, decoder, LONG)
