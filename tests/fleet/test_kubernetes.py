"""The manifests: before a real API server, and their containers run as a kubelet would run them."""

import json
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import grpc
import pytest
import yaml
from docker.types import Mount
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedmocha.fleet import layout, plan
from fedmocha.fleet.control import check_alive, execute
from fedmocha.fleet.transfer import get_file, put_file
from fedmocha.protos.v1 import status_pb2, status_pb2_grpc
from support.containers import eventually
from support.namespaces import two_hosts
from support.outcomes import JOB, assert_refused
from support.processes import Fleet, fedmocha, wait_until, write_devices

MANIFESTS = Path(__file__).parents[2] / "deploy/kubernetes"


def test_the_health_port_answers_without_tls_and_serves_nothing_else(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        place = f"127.0.0.1:{holder.getsockname()[1]}"
        env = {"FEDMOCHA_HEALTH_LISTEN": place}
        words = ("--state", tmp_path / "refused", "--listen", "127.0.0.1:0", "--page", "off")
        done = fedmocha("coordinator", *words, "--devices", 1, env=env)
        assert_refused(done, 1, "FEDMOCHA_HEALTH_LISTEN", "in use")
    with Fleet(tmp_path) as fleet, grpc.insecure_channel(place) as channel:
        fleet.coordinator("--devices", 1, *JOB, env=env)
        check = health_pb2_grpc.HealthStub(channel).Check
        answer = check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
        assert answer.status == answer.SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            status_pb2_grpc.StatusStub(channel).GetStatus(status_pb2.GetStatusRequest())
        assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.fixture
def kubectl(tmp_path):
    """Speaks to a control plane that has a network namespace to itself, and no node."""
    programs = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {', '.join(programs)} on the PATH")
    token = secrets.token_hex(16)
    (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "accounts.key"], check=True)
    with two_hosts() as (host, _), ExitStack() as stack:

        def start(command):
            server = subprocess.Popen([*host.prefix, *command.split()], cwd=tmp_path)
            stack.callback(server.wait)
            stack.callback(server.kill)

        def run(words, *more, check=True):
            options = ("--kubeconfig=config", "--cache-dir=cache", "--warnings-as-errors")
            command = [*host.prefix, "kubectl", *options, *words.split(), *more]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0 or not check, done.stderr
            return done

        cluster = {"server": f"https://{host.ip}:6443", "certificate-authority": "apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        start("etcd --data-dir=etcd")
        start(f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={host.ip}
            --cert-dir=. --token-auth-file=tokens --service-cluster-ip-range=10.0.0.0/24
            --service-account-issuer=https://cluster.test --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key""")
        wait_until(lambda: run("get namespace default", check=False).stdout, "the API server")
        start("""kube-controller-manager --kubeconfig=config --leader-elect=false --secure-port=0
            --controllers=statefulset,serviceaccount""")
        yield run


def stateful_set(role):
    documents = yaml.safe_load_all((MANIFESTS / f"{role}.yaml").read_text())
    return next(each for each in documents if each["kind"] == "StatefulSet")["spec"]


@pytest.mark.slow
def test_a_cluster_makes_their_pods_under_the_restricted_security_standard(kubectl):
    standards = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    kubectl("label namespace default", *standards)
    kubectl("apply --validate=strict --filename", MANIFESTS)

    def names(*words):
        return [name.partition("/")[2] for name in kubectl("get -oname", *words).stdout.split()]

    pods = ["fedmocha-agent-0", "fedmocha-coordinator-0"]
    wait_until(lambda: names("pods") == pods, "the pods")
    assert names("persistentvolumeclaims") == [f"state-{pod}" for pod in pods]
    service = json.loads(kubectl("get service fedmocha-coordinator -ojson").stdout)
    selector = ",".join(map("=".join, service["spec"]["selector"].items()))
    assert names("pods", "--selector", selector) == pods[1:]
    assert "violates PodSecurity" in kubectl("run planted --image=x", check=False).stderr


PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
channel = grpc.insecure_channel(sys.argv[1])
print(rpc.HealthStub(channel).Check(pb.HealthCheckRequest(), wait_for_ready=True, timeout=120))
"""


@pytest.mark.containers
@pytest.mark.timeout(1800)
def test_their_containers_train_with_no_root_and_a_read_only_system(engine, image, tmp_path):
    with ExitStack() as stack:
        network = engine.networks.create(f"fedmocha-test-{secrets.token_hex(4)}", internal=True)
        stack.callback(network.remove)

        def start(role, files, *more):
            pod = stateful_set(role)["template"]["spec"]
            (spec,) = pod["containers"]
            mounts = [Mount(each["mountPath"], None) for each in spec["volumeMounts"]]
            container = engine.containers.create(
                image,
                [*spec["command"], *spec["args"], *more],
                environment={each["name"]: each["value"] for each in spec["env"]},
                user="{runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
                read_only=spec["securityContext"]["readOnlyRootFilesystem"],
                cap_drop=spec["securityContext"]["capabilities"]["drop"],
                mem_limit=spec["resources"]["limits"]["memory"].removesuffix("i"),
                mounts=mounts,
                labels={plan.SERVICE_LABEL: role},
                network=network.name,
                networking_config={
                    network.name: engine.api.create_endpoint_config(aliases=[f"fedmocha-{role}"])
                },
            )
            stack.callback(container.remove, force=True, v=True)
            for path, content in files.items():
                put_file(container, PurePosixPath(path), content)
            container.start()
            container.reload()
            return container, spec

        coordinator, spec = start("coordinator", {})
        for kind in ("startup", "readiness", "liveness"):
            place = f"fedmocha-coordinator:{spec[f'{kind}Probe']['grpc']['port']}"
            assert execute(coordinator, ["python", "-c", PROBE, place]).strip() == "status: SERVING"
        invite = execute(coordinator, ["fedmocha", "invite", "--uses=2"]).encode()
        agents = [
            start("agent", {"/data/rows.csv": file.read_bytes(), "/invite/invite": invite}, *more)[
                0
            ]
            for file, more in zip(write_devices(tmp_path, 2), ([], ["--name=site-2"]), strict=True)
        ]

        def trained():
            for container in (coordinator, *agents):
                container.reload()
                check_alive(container)
            return all(get_file(each, layout.DEVICE / "state/model.npz") for each in agents)

        eventually(trained, "the agents' models")
        for container in (*agents, coordinator):
            container.stop(timeout=60)
            assert container.wait()["StatusCode"] == 0
