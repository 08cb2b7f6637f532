"""The Helm chart, against a real API server, and its pod's settings against a real ballastd."""

import json
import os
import shutil
import signal
import stat
import subprocess
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest

import ballast
from ballast import _gguf

yaml = pytest.importorskip("yaml")

VALUES = Path(__file__).parent / "values"
VARIANTS = sorted(path.stem for path in VALUES.glob("*.yaml"))


def render(tools, chart, variant):
    values = VALUES / f"{variant}.yaml"
    return tools.run("helm", "template", variant, chart, "--namespace", variant, "-f", values)


def pod_template(manifest, kind="StatefulSet"):
    (found,) = (item for item in yaml.safe_load_all(manifest) if item["kind"] == kind)
    return found["spec"]["template"]


def operator_resource(kind):
    """Stands in for the Prometheus Operator's definition, and checks no fields."""
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tools):
    """Runs kubectl against an API server with no nodes."""
    store, peer = (f"http://127.0.0.1:{tools.free_port()}" for _ in range(2))
    port = tools.free_port()
    certificate, key = tools.certify(tools.folder / "apiserver")
    (tools.folder / "tokens.csv").write_text("test,admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tools.folder / "kubeconfig").write_text(json.dumps(settings))
    tools.start(
        "etcd",
        "--unsafe-no-fsync",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    )
    tools.start(
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=192.0.2.0/24",
        "--disable-admission-plugins=ServiceAccount,RuntimeClass",
    )
    access = [
        f"--kubeconfig={tools.folder / 'kubeconfig'}",
        f"--cache-dir={tools.folder / 'cache'}",
    ]
    tools.wait_until(
        lambda: not tools.attempt("kubectl", *access, "get", "--raw=/readyz").returncode
    )

    def run(*arguments, stdin=None):
        return tools.run("kubectl", *access, *arguments, stdin=stdin)

    for kind in ("ServiceMonitor", "PrometheusRule"):
        run("apply", "-f-", stdin=json.dumps(operator_resource(kind)))
    run("wait", "--for=condition=established", "crd", "--all")
    return run


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_passes_helm_lint(tools, chart, variant):
    report = tools.run("helm", "lint", "--strict", chart, "-f", VALUES / f"{variant}.yaml")
    assert "0 chart(s) failed" in report


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_api_server_takes_it_under_the_restricted_profile(tools, chart, kubectl, variant):
    manifest = render(tools, chart, variant)
    kubectl("create", "namespace", variant)
    kubectl("label", "namespace", variant, "pod-security.kubernetes.io/enforce=restricted")
    applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", stdin=manifest)
    assert applied.count(" created") == len(list(yaml.safe_load_all(manifest)))

    # The profile is enforced on pods, which no controller is here to make.
    spec = pod_template(manifest)["spec"]
    claim = {"name": "store", "persistentVolumeClaim": {"claimName": "store"}}
    spec["volumes"] = [*(spec["volumes"] or []), claim]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    assert "created" in kubectl("create", "--namespace", variant, "-f-", stdin=json.dumps(pod))


def test_the_manuals_release_installs(tools, chart, kubectl, example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tools.folder / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tools.folder / "cache"))
    Path("deploy").symlink_to(chart.parents[1])
    Path("tokens").write_text("compute a-token\n")
    Path("my-values.yaml").write_text(example("deployment.md", "yaml", "replicas:"))
    tools.find("helm")
    # Without these, Helm's own variables could name another cluster.
    for name in [name for name in os.environ if name.startswith("HELM_")]:
        monkeypatch.delenv(name)
    notes = tools.run("bash", "-ec", example("deployment.md", "sh", "helm install"))

    assert example("deployment.md", "text", "dns:///").strip() in notes
    assert "None" in kubectl("get", "service", "ballast-headless")
    made = json.loads(kubectl("get", "statefulset", "ballast", "--output=json"))["spec"]
    (secret,) = (v["secret"] for v in made["template"]["spec"]["volumes"] if "secret" in v)
    assert kubectl("get", "secret", secret["secretName"], "--output=jsonpath={.data.tokens}")


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("replica=2", "replica"),
        ("gpus=-1", "gpus"),
        ("tls.mutual=true", "needs tls.secretName"),
        ("models.preload={a.gguf}", "needs models.volume"),
        ("nodeLocal.enabled=true,tls.secretName=s", "takes no tls"),
        ("nodeLocal.enabled=true,store.enabled=true", "takes no store"),
        ("nodeLocal.enabled=true,autoscaling.enabled=true", "takes no autoscaling"),
    ],
)
def test_a_mistake_in_the_values_is_named(tools, chart, setting, complaint):
    done = tools.attempt("helm", "template", chart, "--set", setting)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_a_pod_asks_for_its_gpu_and_will_not_run_without_it(tools, chart):
    (container,) = pod_template(render(tools, chart, "plain"))["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "--devices=cuda" in container["args"]


def test_its_version_is_the_projects(chart):
    described = yaml.safe_load((chart / "Chart.yaml").read_text())
    version = (chart.parents[2] / "VERSION").read_text().strip()
    assert described["version"] == described["appVersion"] == version


def test_ballastd_runs_with_its_arguments_and_passes_its_probes(tools, chart, ballastd, tmp_path):
    (container,) = pod_template(render(tools, chart, "everything"))["spec"]["containers"]
    ports = {port["name"]: tools.free_port() for port in container["ports"]}
    stand_ins = {"--devices=cuda": "--devices=cpu"}
    for port in container["ports"]:
        stand_ins[f"[::]:{port['containerPort']}"] = f"127.0.0.1:{ports[port['name']]}"
    for mount in container["volumeMounts"]:
        (tmp_path / mount["name"]).mkdir()
        stand_ins[f"={mount['mountPath']}"] = f"={tmp_path / mount['name']}"
    arguments = container["args"]
    for old, new in stand_ins.items():
        arguments = [argument.replace(old, new) for argument in arguments]

    _gguf.write(tmp_path / "models/model.gguf", {"w": np.full((1, 2), 3, np.float32)})
    certificate, key = tools.certify(tmp_path / "tls")
    shutil.copy(certificate, tmp_path / "tls/ca.crt")
    token = "a-token-that-may-only-compute"
    (tmp_path / "tokens/tokens").write_text(f"compute {token}\n")
    process = tools.start(str(ballastd), *arguments)

    def passes(probe):
        get = container[probe]["httpGet"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{ports[get['port']]}{get['path']}", timeout=10):
                return True
        except OSError:
            return False

    tools.wait_until(lambda: passes("startupProbe"))
    assert passes("readinessProbe")
    assert passes("livenessProbe")
    tls = ballast.Tls(ca=certificate, cert=certificate, key=key)
    with ballast.Client(f"127.0.0.1:{ports['grpc']}", tls=tls, token=token) as client:
        assert client.linear(np.ones(2, np.float32), "m/w").tolist() == [6]
        with pytest.raises(ballast.Error) as refusal:
            client.delete("m/w")
        assert refusal.value.code is grpc.StatusCode.PERMISSION_DENIED

    subprocess.run(container["lifecycle"]["preStop"]["exec"]["command"], check=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0


def test_node_local_server_shares_memory_with_any_user(
    tools, chart, kubectl, example, ballastd, tmp_path, monkeypatch
):
    (values := tmp_path / "values.yaml").write_text(example("deployment.md", "yaml", "nodeLocal:"))
    monitored = "serviceMonitor.enabled=true,networkPolicy.enabled=true"
    manifest = tools.run("helm", "template", "local", chart, "-f", values, "--set", monitored)
    assert "50051" not in manifest
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", stdin=manifest)
    ours = pod_template(manifest, "DaemonSet")["spec"]
    theirs = yaml.safe_load(example("deployment.md", "yaml", "volumeMounts:"))
    assert theirs["volumes"][0]["hostPath"]["path"] == ours["volumes"][0]["hostPath"]["path"]

    (container,) = ours["containers"]
    metrics = f"127.0.0.1:{tools.free_port()}"
    stand_ins = {"=cuda": "=cpu", "[::]:9051": metrics}
    stand_ins |= {f"{mount['mountPath']}/": f"{tmp_path}/" for mount in container["volumeMounts"]}
    command = container["command"] + container["args"]
    for old, new in stand_ins.items():
        command = [word.replace(old, new) for word in command]
    (tmp_path / "tokens").write_text("compute a-token\n")
    monkeypatch.setenv("PATH", f"{ballastd.parent}:{os.environ['PATH']}")
    tools.start(shutil.which(command[0]), *command[1:])

    socket = tmp_path / "ballast.sock"
    tools.wait_until(socket.exists)
    assert socket.stat().st_mode & stat.S_IWOTH
    with ballast.Client(f"unix:{socket}", token="a-token") as client:
        assert (client.elementwise("neg", np.ones(1 << 16, np.float32)) == -1).all()
        assert "memfd:ballast" in Path("/proc/self/maps").read_text()
