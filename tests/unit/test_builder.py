"""The parts of a build that need no registry and no kernel."""

import json
import os
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, unquote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from api import kinds
from api.v1alpha1.kernel_module import KernelModule
from controller.agent import dkms
from controller.agent.kernel import Failure
from controller.builder import credentials, main, registry
from controller.builder.registry import Access, Reference, Repository
from controller.builder.signing import Signer, files_to_sign
from controller.images.build_pod import BuildPod
from controller.images.recipe import recipe_for
from controller.loaders.build_jobs import Answer, BuildJob, Handoff, Task
from controller.objects.context import PlanContext
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.policy import trim_policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings, Snapshot


def reason_of(act):
    with pytest.raises(Failure) as caught:
        act()
    return caught.value.reason


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("xe:1", ("docker.io", "library/xe", "1")),
        ("acme/xe:1", ("docker.io", "acme/xe", "1")),
        ("localhost/xe:1", ("localhost", "xe", "1")),
        ("r.example.com:5000/a/b:1@sha256:00", ("r.example.com:5000", "a/b", "sha256:00")),
    ],
)
def test_references(image, parts):
    assert Reference.parse(image) == parts


def test_the_most_specific_credentials_are_used_and_never_another_hosts():
    scopes = {"https://index.docker.io/v1/": "hub", "r.example.com": "host", "r.example.com/team": "team"}
    auths = {scope: {"auth": name} for scope, name in (scopes | {"*.example.com": "any"}).items()}
    wanted = {
        "xe:1": "hub",
        "r.example.com/team/xe:1": "team",
        "r.example.com/teams:1": "host",
        "s.example.com/x:1": "any",
    }
    wanted |= dict.fromkeys(("r.example.co/x:1", "a.b.example.com/x:1", "s.example.com:5000/x:1", "example.com/x:1"))
    found = {image: credentials.for_repository(*Reference.parse(image)[:2], auths).get("auth") for image in wanted}
    assert found == wanted


@pytest.mark.parametrize(
    ("key", "content"),
    [(".dockerconfigjson", "{"), (".dockerconfigjson", '{"auths": {"r": 1}}'), (".dockercfg", "[]"), ("token", "t")],
)
def test_a_secret_that_is_not_a_registrys_is_named(tmp_path, key, content):
    (tmp_path / key).write_text(content)
    with pytest.raises(Failure, match="The Secret of pullSecret"):
        credentials.in_secret(tmp_path, "pullSecret")


@pytest.fixture
def token_registry():
    """As the public ones answer. Its images are named for their status. Like Quay, it hides the repository "new"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            given, name = self.headers["Authorization"], self.path.rpartition("/")[2]
            if self.path.startswith("/token"):
                code = {"Basic dTpw": 200, "Basic dTpx": 404}.get(given, 401)
                self.answer(code, {"token": "t" if "/new" not in unquote(self.path).replace(":", "/") else self.path})
            elif given == "Bearer t" or "push" in (given or ""):
                self.answer(int(name), {"config": {"digest": "200", "Labels": {"a": "b"}}})
            else:
                self.answer(401, {})

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            is_right = (form["grant_type"], form["refresh_token"]) == (["refresh_token"], ["identity"])
            self.answer(200 if is_right else 401, {"access_token": "t"})

        def answer(self, code, body):
            self.send_response(code)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.headers["Host"]}/token",service="s"')
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_authority_that_is_no_certificate_is_named(tmp_path):
    (junk := tmp_path / "ca.crt").write_text("junk")
    assert reason_of(lambda: Repository("localhost/a:1", Access(authorities=[junk]))) == "RegistryUntrusted"


def test_a_registry_with_tokens(token_registry):
    def ask(tag, password="p", allows_http=True):
        access = Access({token_registry: {"username": "u", "password": password}}, allows_http)
        return Repository(f"{token_registry}/a:{tag}", access).labels()

    assert (ask(200), ask(404)) == ({"a": "b"}, None)
    assert reason_of(lambda: ask(503)) == reason_of(lambda: ask(404, "q")) == "RegistryUnreachable"
    assert reason_of(lambda: ask(404, "wrong")) == "RegistryDenied"
    assert reason_of(lambda: ask(404, allows_http=False)) in ("RegistryUntrusted", "RegistryUnreachable")


def test_an_identity_token_is_exchanged_and_a_new_repository_is_absent_to_one_who_may_push(token_registry):
    def ask(name, entry, **access):
        return Repository(f"{token_registry}/{name}", Access({token_registry: entry}, True, **access)).labels()

    assert ask("a:200", {"identitytoken": "identity"}) == {"a": "b"}
    assert reason_of(lambda: ask("a:200", {"identitytoken": "stale"})) == "RegistryDenied"
    assert reason_of(lambda: ask("new:404", {"auth": "dTpw"})) == "RegistryDenied"
    assert ask("new:404", {"auth": "dTpw"}, may_push=True) is None


@pytest.mark.parametrize(
    ("found", "asked", "outcome"),
    [
        (None, {}, "todo"),
        (None, {"builds": False}, "BuildPending"),
        (None, {"namespaces": 0}, "NoUserNamespaces"),
        (None, {"lacks": "a Dockerfile"}, "BuildInputMissing"),
        ({}, {"rebuild": 5}, None),
        ({main.INPUTS: "i"}, {}, None),
        ({main.INPUTS: "other"}, {}, "outdated"),
        ({main.INPUTS: "other"}, {"lacks": "a Dockerfile"}, None),
        ({main.INPUTS: "i"}, {"rebuild": 5}, "todo"),
        ({main.INPUTS: "i", main.REBUILD: "4"}, {"rebuild": 5}, "todo"),
        ({main.INPUTS: "i", main.REBUILD: "5"}, {"rebuild": 5}, None),
        ({main.INPUTS: "i", main.REBUILD: "10"}, {"rebuild": 5}, None),
    ],
)
def test_what_is_built(found, asked, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(registry.Repository, "labels", lambda _: found)
    for name in ("_TODO", "_OUTDATED"):
        monkeypatch.setattr(main, name, tmp_path / getattr(main, name).name)
    (elsewhere := tmp_path.with_suffix(".work")).mkdir()
    monkeypatch.setattr(main, "_ABSENT", elsewhere / "absent")
    for name in ("PULL_AUTH", "PUSH_AUTH"):
        monkeypatch.setattr(main, name, elsewhere)
    monkeypatch.setattr(main, "_USER_NAMESPACES", elsewhere / "namespaces")
    (elsewhere / "namespaces").write_text(f"{asked.get('namespaces', 100)}\n")
    request = {"image": "a:1", "insecure": False, "verify": True, "inputs": "i", "rebuild": 0, "lacks": ""}
    request |= {"builds": True, "hosts": [], **asked}
    try:
        main._look(request)
    except Failure as failure:
        (tmp_path / failure.reason).touch()
    assert [path.name for path in tmp_path.iterdir()] == ([outcome] if outcome else [])
    assert (elsewhere / "absent").exists() == (found is None)


@pytest.mark.parametrize(
    ("log", "reason", "ends"),
    [
        ("a.c:3:1: error: no\nmake: *** Error 1\nerror: while running runtime: exit 2", "BuildFailed", "error: no"),
        ('error building at STEP "RUN echo unauthorized": while running runtime: exit 1', "BuildFailed", "exit 1"),
        (
            "[1/2] STEP 2/2: RUN x || echo b.c:1: error: maybe\na.c:1: error: no",
            "BuildFailed",
            "fails: a.c:1: error: no",
        ),
        ('Error: building at STEP "RUN curl || echo unauthorized": exit status 1', "BuildFailed", "status 1"),
        ("gcc-12: fatal error: Killed signal terminated program cc1\nError: exit status 2", "Starved", "status 2"),
        ("Error: committing container: write /work/a: no space left on device", "Starved", "device"),
        ('Error: building at STEP "RUN echo No space left on device": exit status 1', "BuildFailed", "status 1"),
        ('Error: building at STEP "RUN make": while running runtime: exit status 137', "Starved", "137"),
        ("collect2: fatal error: ld terminated with signal 9 [Killed]", "Starved", "[Killed]"),
        ("  CC [M]  a.o\nKilled", "Starved", "Killed"),
        ("Error: reading manifest 1 in r/a: requested access to the resource is denied", "RegistryDenied", "denied"),
        ("Error: received unexpected HTTP status: 403 Forbidden", "RegistryDenied", "Forbidden"),
        ("Error: open /work/a: permission denied", "BuildFailed", "denied"),
        ("checking whether a blob exists: authentication required", "RegistryDenied", "required"),
        ("pinging container registry r: x509: unknown authority", "RegistryUntrusted", "authority"),
        ("pinging container registry r: dial tcp: refused", "RegistryUnreachable", "refused"),
    ],
)
def test_what_a_log_is_taken_for(log, reason, ends):
    failure = main.failure_in(log, "build")
    assert failure.reason == reason and str(failure).endswith(ends)


def key_and_certificate():
    key, name, now = ec.generate_private_key(ec.SECP384R1()), x509.Name.from_rfc4514_string("CN=t"), datetime.now(UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, hashes.SHA256())
    text = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return text, certificate.public_bytes(serialization.Encoding.DER)


def test_a_key_must_be_its_certificates_and_signing_again_replaces_the_signature():
    (key, certificate), (other, _) = key_and_certificate(), key_and_certificate()
    for pair in ((other, certificate), (b"", certificate), (key, key)):
        assert reason_of(lambda pair=pair: Signer(*pair)) == "BadSigningKey"
    signer = Signer(key, certificate)
    assert signer.signed(signer.signed(b"module")).count(b"~Module signature appended~") == 1


def test_no_link_leads_the_signer_out_of_the_image(tmp_path):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "key").touch()
    (root / "a+b.ko").touch()
    (root / "link.ko").symlink_to(tmp_path / "key")
    assert files_to_sign(root, [["/*.ko"], ["/a_b.ko", "/a+b.ko"], ["/**.ko"]]) == [root / "a+b.ko"]
    assert reason_of(lambda: files_to_sign(root, [["/*.ko"], ["/link.ko"]])) == "NothingToSign"


def test_a_recipe_has_kmms_arguments_the_toolkit_and_the_proxies():
    arguments = [{"name": "KERNEL_VERSION", "value": "mine"}, {"name": "A", "value": "$(B) --c"}]
    build = {"dockerfileConfigMap": {"name": "d"}, "buildArgs": arguments}
    spec = KernelModule.model_validate({"image": "r/a:1", "kernelMappings": [{"regexp": ".", "build": build}]})
    snapshot = Snapshot(
        Settings("ns", "agent", {}, {"HTTPS_PROXY": "http://proxy"}),
        objects={kinds.CONFIG_MAP: {"d": {"data": {"dockerfile": "ARG DTK_AUTO"}}}},
        kept={kinds.IMAGE_STREAM: {"driver-toolkit": {"9.6.20250523-0": "r/dtk:1"}}},
    )
    context = PlanContext(trim_policy({"metadata": {"name": "p"}}), snapshot, Clock(0))
    node = Node("n", "", "", {}, os_image="Red Hat Enterprise Linux CoreOS 9.6.20250523-0 (Plow)")
    recipe = recipe_for(context, spec, "6.1.0+a-b+", "r/a:1", node)
    assert (recipe.arguments["KERNEL_VERSION"], recipe.arguments["DTK_AUTO"]) == ("6.1.0+a-b", "r/dtk:1")
    assert not recipe.lacks and "DTK_AUTO" in recipe_for(context, spec, "6.1.0", "r/a:1", None).lacks
    buildah = BuildPod(context, recipe, Task.BUILD).spec()["initContainers"][1]
    assert "--build-arg=A=$$(B) --c" in buildah["command"]
    assert {"name": "https_proxy", "value": "http://proxy"} in buildah["env"]


@pytest.mark.parametrize(("secret", "is_refused"), [("token", False), ("key", True), ("push", True)])
def test_the_dockerfile_is_given_neither_the_signing_key_nor_the_push_secret(secret, is_refused):
    sign = {"keySecret": {"name": "key"}, "certSecret": {"name": "cert"}, "filesToSign": ["/opt/a.ko"]}
    build = {"dockerfileConfigMap": {"name": "d"}, "secrets": [{"name": secret}]}
    mapping = {"regexp": ".", "build": build, "sign": sign}
    spec = KernelModule.model_validate({"image": "r/a:1", "kernelMappings": [mapping]})
    objects = {kinds.CONFIG_MAP: {"d": {"data": {"dockerfile": "FROM x"}}}}
    snapshot = Snapshot(Settings("ns", "agent", {}, {}), objects=objects)
    policy = {"metadata": {"name": "p"}, "spec": {"kernelModule": {"image": "r/a:1", "pushSecret": {"name": "push"}}}}
    context = PlanContext(trim_policy(policy), snapshot, Clock(0))
    assert bool(recipe_for(context, spec, "6.1.0", "r/a:1", None).lacks) == is_refused


def test_an_edition_changes_with_a_push_or_a_recovery_and_not_with_a_routine_look():
    found, pushed, denied = Answer(), Answer(has_pushed=True), Answer(Problem("RegistryDenied", ""))
    handoff, editions = Handoff(attempt="a"), []
    for number, answer in enumerate((denied, found, found, pushed, found, denied, found, found)):
        job = BuildJob({"metadata": {"name": str(number)}}, number, Handoff.decode(handoff.encode()), 1, answer)
        handoff = job.handoff_for("a")._replace(task=Task.LOOK)
        editions.append(job.edition)
    assert editions == ["", "1", "1", "3", "3", "3", "6", "6"]


def test_no_number_of_other_builds_costs_a_node_those_of_its_driver_and_its_way_back(tmp_path, monkeypatch):
    monkeypatch.setattr(dkms, "_BUILDS", tmp_path / "dkms")
    monkeypatch.setattr(dkms, "WORK", tmp_path)
    monkeypatch.setattr(os, "sync", lambda: None)
    monkeypatch.setattr(dkms.signatures, "sign", lambda *_: None)
    monkeypatch.setattr(dkms.signatures, "are_enforced", lambda: False)
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/m.ko").touch()
    for number in range(20):
        request = {"module": "m", "build": str(number), "kernel": "6.1.0"}
        dkms.collect(request)
        if number < 3:
            dkms.note_loaded(request)
        for path in (tmp_path / "dkms/m").glob(f"{number}*"):
            if path.stem == str(number):
                os.utime(path, (number, number))
    assert sorted(int(path.name) for path in (tmp_path / "dkms/m").iterdir() if path.is_dir()) == [1, 2, *range(14, 20)]
