"""Each file passes its platform's validator, and a broken copy does not. None of this needs an engine or a cluster."""

import json
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from afresh.core.programs import fetch_program, find_program

SECRETS = "RAY_AUTH_TOKEN=a-token\nAFRESH_REDIS_PASSWORD=a-password\nAFRESH_DASHBOARD_TOKEN=another\n"


@pytest.fixture
def copy(deploy, tmp_path):
    return shutil.copytree(deploy, tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def refused(result):
    assert result.returncode != 0
    return result.stdout + result.stderr


def spoil(path, right, wrong):
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))


@pytest.mark.slow
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]], ids=["cpu", "gpu"])
def test_compose(copy, files):
    folder, program = copy / "compose", find_program(["docker-compose"], "docker-compose")

    def render():
        options = [f"--file={name}" for name in files]
        return run(program, *options, "config", "--format=json", cwd=folder, env={"HOME": str(folder)})

    assert "put it in .env" in refused(render())
    (folder / ".env").write_text(SECRETS)
    services = json.loads(passed(render()))["services"]
    assert services["train"]["environment"]["AFRESH_REDIS_URL"] == "redis://:a-password@redis:6379"
    assert services["train"]["environment"]["AFRESH_DASHBOARD_TOKEN"] == "another"  # its host is not loopback
    nodes = [services[name] for name in ("head", "rollout", "train")]
    assert {(node["image"], node["environment"]["RAY_AUTH_TOKEN"]) for node in nodes} == {
        (nodes[0]["image"], "a-token")
    }
    assert (services["head"]["build"]["args"]["TORCH_BACKEND"] == "cpu") == (len(files) == 1)
    commands = str([(each.get("entrypoint"), each["command"], each.get("healthcheck")) for each in services.values()])
    assert "a-token" not in commands and "a-password" not in commands

    spoil(folder / files[-1], "    command:", "    comand:")
    assert "comand" in refused(render())


def validate(resource):
    """Returns the pod specs in it. Kubernetes has no schema for a RayJob, only for its pod templates."""
    if resource["kind"] != "RayJob":
        kubernetes_validate.validate(resource, "1.33", strict=True)
        return []
    cluster = resource["spec"]["rayClusterSpec"]
    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    templates = [resource["spec"]["submitterPodTemplate"], *(group["template"] for group in groups)]
    for template in templates:
        validate({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": template})
    return [template["spec"] for template in templates]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("rayjob.yaml", "preStop"),
        ("redis.yaml", "readinessProbe"),
        ("network-policy.yaml", "policyTypes"),
        ("volume.yaml", "accessModes"),
    ],
)
def test_kubernetes_schemas(copy, name, field):
    path = copy / "kuberay" / name
    for resource in yaml.safe_load_all(path.read_text()):
        validate(resource)
    spoil(path, field, field.lower())
    with pytest.raises(kubernetes_validate.ValidationError, match=field.lower()):
        validate(next(yaml.safe_load_all(path.read_text())))


@pytest.mark.slow
def test_kustomization(copy):
    # Not from PATH: some clouds' kubectl is a wrapper that first asks the current cluster for its version.
    command = (fetch_program("kubectl", "kubernetes-client"), "kustomize", copy / "kuberay")
    resources = list(yaml.safe_load_all(passed(run(*command))))
    pods = [pod for resource in resources for pod in validate(resource)]
    assert [pod["containers"][0]["image"].partition(":")[0] for pod in pods] == ["registry.example.com/afresh"] * 4
    assert not {"Secret", "PersistentVolumeClaim"} & {resource["kind"] for resource in resources}
    claim = yaml.safe_load((copy / "kuberay/volume.yaml").read_text())["metadata"]
    assert {resource["metadata"]["namespace"] for resource in resources} == {claim["namespace"]}
    (project,) = (resource for resource in resources if resource["kind"] == "ConfigMap")
    runs, files = pods[1]["volumes"]
    assert runs["persistentVolumeClaim"]["claimName"] == claim["name"]
    assert files["configMap"]["name"] == project["metadata"]["name"]

    spoil(copy / "kuberay/kustomization.yaml", "redis.yaml", "reddis.yaml")
    assert "reddis.yaml" in refused(run(*command))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "word"), [("slurm/train.sbatch", "$config"), ("kuberay/train.sh", "$RUN_DIR")])
def test_shellcheck(copy, name, word):
    command = (find_program(["shellcheck"], "shellcheck"), copy / name)
    passed(run(*command))
    spoil(copy / name, f'"{word}"', word)
    assert "SC2086" in refused(run(*command))


@pytest.mark.slow
def test_dockerfile(copy):
    if not shutil.which("npx"):
        pytest.skip("dockerfile-utils needs npm")
    command = ("npx", "--yes", "dockerfile-utils@0.16.3", "lint", copy / "Dockerfile")
    assert passed(run(*command)) == ""
    spoil(copy / "Dockerfile", "COPY pyproject.toml ./", "COPY pyproject.toml")
    assert "COPY" in refused(run(*command))


@pytest.mark.slow
def test_dockerfile_shell(deploy):
    text = (deploy / "Dockerfile").read_text().replace("\\\n", "")
    script = "\n".join(re.findall(r"^RUN (.*)$", text, re.MULTILINE))
    command = (find_program(["shellcheck"], "shellcheck"), "--shell=sh", "-")
    passed(run(*command, input=script))
    assert "SC1072" in refused(run(*command, input=script.replace('RAY_VERSION"', "RAY_VERSION")))
