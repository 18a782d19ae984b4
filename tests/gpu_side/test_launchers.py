"""Compose's and Kubernetes' commands as processes, and nodes on a real Ray."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from cluster import hold, isolated, own_names, run
from mishaps import until

import lossfleet

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.integration


def test_compose_accepts_the_file():
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("needs docker-compose")

    def services(*options):
        words = [compose, *options, "config", "--services"]
        return set(subprocess.check_output(words, cwd=ROOT, text=True).split())

    assert services() == {"workers", "trainer"}
    assert services("--profile", "gpu") == {"workers", "trainer", "trainer-gpu"}


@isolated
def test_the_compose_services_train_the_demo(tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    workers, trainer = services["workers"], services["trainer"]
    assert {service["user"] for service in services.values()} == {"lossfleet"}
    # One home folder stands for the volume that both mount.
    assert f"{workers['volumes'][0]}:ro" in trainer["volumes"]
    own_names(tmp_path).write_text("127.0.0.1 workers\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    environment = {"HOME": str(tmp_path), "PATH": path, "LOKY_MAX_CPU_COUNT": "2"}

    def start(words, **more):
        words = [word.replace("/opt/lossfleet", str(ROOT)) for word in words]
        env = {**environment, **more}
        return subprocess.Popen(words, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    def healthy():
        with start(workers["healthcheck"]["test"][1:]) as check:
            check.communicate()
        return check.returncode == 0

    assert not healthy()
    with start(workers["command"]) as node:
        try:
            until(healthy)
            with start([*trainer["command"], "--steps", "3"], **trainer["environment"]) as training:
                output, _ = training.communicate()
            with start(["lossfleet", "status", "workers", "--json"]) as status:
                (entry,) = yaml.safe_load(status.stdout)
        finally:
            node.terminate()
    assert (training.returncode, node.returncode) == (0, 0), output
    assert entry["samples"] > 0
    assert (tmp_path / "out" / "forecast.png").exists()
    assert (tmp_path / workers["volumes"][0].partition("/home/lossfleet/")[2] / "key").exists()


def test_the_gpu_trainer_fails_without_a_gpu(tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    _, script, *options = services["trainer-gpu"]["command"]
    done = subprocess.run(
        [sys.executable, script.replace("/opt/lossfleet", str(ROOT)), *options],
        cwd=tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "finds no GPU" in done.stderr


def manifest():
    documents = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    return {document["kind"]: document for document in documents}


@pytest.mark.parametrize("version", ["1.30", "1.35"])
@pytest.mark.parametrize("kind", ["Service", "Deployment", "Job"])
def test_the_kubernetes_manifest_fits_the_schemas(kind, version):
    schemas, document = pytest.importorskip("kubernetes_validate"), manifest()[kind]
    assert schemas.validate(document, version, strict=True) == version
    document["spec"]["misspelt"] = 1
    with pytest.raises(schemas.ValidationError):
        schemas.validate(document, version, strict=True)


def test_the_kubernetes_trainer_finds_the_nodes_and_their_key():
    service, deployment, job = (manifest()[kind] for kind in ("Service", "Deployment", "Job"))
    nodes, trainer = deployment["spec"]["template"], job["spec"]["template"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == nodes["metadata"]["labels"]
    port = nodes["spec"]["containers"][0]["command"][-1].rpartition(":")[2]
    address = {"name": "LOSSFLEET_ADDRESS", "value": f"{service['metadata']['name']}:{port}"}
    assert address in trainer["spec"]["containers"][0]["env"]
    assert nodes["spec"]["volumes"] == trainer["spec"]["volumes"]


@isolated
def test_the_kubernetes_commands_give_a_node_that_passes_its_probes(tmp_path):
    pod = manifest()["Deployment"]["spec"]["template"]["spec"]
    (first,), (container,) = pod["initContainers"], pod["containers"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"

    def inside(text):
        return text.replace("/run/lossfleet", str(tmp_path))

    def start(words):
        env = {each["name"]: inside(each["value"]) for each in container["env"]}
        env |= {"PATH": path, "LOKY_MAX_CPU_COUNT": "1"}
        return subprocess.Popen(
            list(map(inside, words)), env=env, stderr=subprocess.PIPE, text=True
        )

    def passes(probe):
        with start(container[probe]["exec"]["command"]) as check:
            return check.wait() == 0

    for mount in first["volumeMounts"]:
        Path(inside(mount["mountPath"])).mkdir()
    run(sys.executable, "-m", "lossfleet", "keygen", tmp_path / "secret/key")
    (tmp_path / "secret/key").chmod(0o644)
    assert start(first["command"]).communicate() == (None, "")
    assert not passes("startupProbe")
    with start(container["command"]) as node:
        try:
            until(lambda: passes("startupProbe"))
            assert passes("readinessProbe") and passes("livenessProbe")
        finally:
            node.terminate()
        assert "chmod" not in node.communicate()[1]
    assert node.returncode == 0


def test_launch_on_ray_names_the_extra_when_ray_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match='extra "ray"'):
        lossfleet.launch_on_ray(1, 1)


def running(*words):
    """Processes of this namespace with all the words in their command line."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if all(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def start_ray(tmp_path, monkeypatch):
    """For an isolated test: a Ray of 3 CPUs on loopback."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray = pytest.importorskip("ray")
    own_names(tmp_path).write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
    # Ray's sockets need a short path, and its files should go with the namespace.
    run("mount", "-t", "tmpfs", "none", "/dev/shm")
    ray.init(
        address="local",
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir="/dev/shm/ray",
    )
    return ray


@isolated
def test_ray_places_restarts_and_ends_nodes(tmp_path, monkeypatch):
    ray = start_ray(tmp_path, monkeypatch)
    try:
        with lossfleet.launch_on_ray(nodes=2, workers=1) as fleet:
            until(lambda: fleet.workers == 2 and ray.available_resources().get("CPU") == 1)
            x = torch.randn(8, 3, requires_grad=True)
            fleet.loss(lambda row: row.sin().sum(), reduction="sum")(x).backward()
            torch.testing.assert_close(x.grad, x.cos())
            # More than a pipe holds.
            assert fleet.map(lambda n: print("." * n), [100_000] * 2) == [None, None]

            pending = fleet.task(hold).submit([tmp_path] * 8)
            until((tmp_path / "shared").exists)
            running("serve", "--listen")[0].parent().kill()
            until(lambda: fleet.stats()["retries"])
            (tmp_path / "go").touch()
            assert pending.result(90) == ["shared"] * 8
            until(lambda: (fleet.workers, len(fleet.stats()["nodes"])) == (2, 3))

            running("serve", "--listen")[0].kill()
            until(lambda: (fleet.workers, len(fleet.stats()["nodes"])) == (2, 4))
            assert fleet.map(abs, [-1, -2]) == [1, 2]
        until(lambda: not running("lossfleet.loss_workers"))
        until(lambda: ray.available_resources().get("CPU") == 3)
        logs = [file for file in Path("/dev/shm/ray").rglob("logs/*") if file.is_file()]
        assert logs
        assert not [file for file in logs if b"lossfleet-key-1:" in file.read_bytes()]
    finally:
        ray.shutdown()


@isolated
def test_a_trainer_that_fills_its_placement_group_gets_nodes_outside_it(tmp_path, monkeypatch):
    ray = start_ray(tmp_path, monkeypatch)

    def train():
        with lossfleet.launch_on_ray(nodes=1, workers=2) as fleet:
            return fleet.map(abs, [-1, -2]), fleet.workers

    try:
        # As Tune places a trial.
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            ray.util.placement_group([{"CPU": 1}]), placement_group_capture_child_tasks=True
        )
        trial = ray.remote(num_cpus=1, scheduling_strategy=strategy)(train).remote()
        assert ray.get(trial, timeout=120) == ([1, 2], 2)
    finally:
        ray.shutdown()
