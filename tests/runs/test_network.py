"""A local run listens and connects on loopback only."""

import os
import re
import shutil

import pytest

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("strace"), reason="needs root and strace")
LOOPBACK = re.compile(r"127\.\d+\.\d+\.\d+|::1|::ffff:127\.0\.0\.1")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"learner": {"workers": 2, "steps": 3}}, marks=pytest.mark.slow, id="transformers"),
        pytest.param({"rollout": {"engine": "vllm"}, "learner": {"steps": 3}}, marks=pytest.mark.vllm, id="vllm"),
    ],
)
def test_every_address_is_loopback(make_run, tmp_path, settings):
    trace = tmp_path / "trace"
    namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    strace = ["strace", "-f", "-yy", "--seccomp-bpf", "-e", "trace=connect,listen,sendto,sendmmsg", "-o", trace]
    bare = {name: value for name, value in os.environ.items() if not re.match("RAY_|VLLM_|GLOO_|HF_HUB_OFFLINE", name)}
    make_run(**settings).start(prefix=[*namespace, *strace], env=bare).finish(seconds=800)
    text = trace.read_text(errors="replace")
    contacted = re.findall(r'inet_addr\("([^"]+)"|inet_pton\(AF_INET6, "([^"]+)"', text)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[(.*?)\]>", text)
    assert len(contacted) > 10 and len(listening) > 5
    addresses = {"".join(each) for each in contacted} | {each.rpartition(":")[0].strip("[]") for each in listening}
    assert {address for address in addresses if not LOOPBACK.fullmatch(address)} == set()
