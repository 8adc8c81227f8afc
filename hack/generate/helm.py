"""The Helm chart. With its default values it installs what the manifests command prints."""

import json
import re
from typing import NamedTuple

from api import VERSION, Json, crd, kinds, labels
from api.kinds import Kind
from controller.cli.files import to_yaml
from controller.install import manifests, monitoring
from controller.install.manifests import DEFAULT_NAMESPACE, NAME, SELECTOR
from controller.objects.manifests import manifest
from controller.snapshot import mirror
from hack.generate import dashboard
from hack.generate.packaging import HEADER

# A value is absent if it is null, or if `helm upgrade --reuse-values` brings those of a chart that lacked it.
_PREAMBLE = """{{- $isOlder := empty (pick .Values CLEARABLE) }}
{{- range $name, $default := (DEFAULTS) }}
{{- $mayBeAbsent := and (has $name (list CLEARABLE)) (not $isOlder) }}
{{- if and (kindIs "invalid" (index $.Values $name)) (not $mayBeAbsent) }}{{ $_ := set $.Values $name $default }}{{ end }}
{{- end }}
{{- $namespace := eq .Release.Namespace "default" | ternary .Values.namespace .Release.Namespace }}
{{- if gt (len $namespace) LIMIT }}{{ fail "the namespace's name may have at most LIMIT characters" }}{{ end }}
"""  # noqa: E501 (a template's line cannot be broken)
_FIRST_VALUES = ("image", "namespace", "replicas", "imagePullSecrets", "resources")
_CLEARABLE = ("nodeSelector", "affinity", "priorityClassName")
_VARIABLES = """{{- $image := .Values.image }}
{{- if kindIs "map" $image }}
{{- $name := list $image.registry $image.repository | compact | join "/" }}
{{- $image = printf "%s:%s" $name (default .Chart.AppVersion $image.tag | toString) }}
{{- with .Values.image.digest }}{{ $image = printf "%s@%s" $image . }}{{ end }}
{{- end }}
{{- $image = include "kmod-operator.mirrored" (list $image .Values.mirror) }}
{{- $env := list (ENV) }}
{{- $installed := list (and .Values.serviceMonitor.enabled "ServiceMonitor") (and .Values.prometheusRule.enabled "PrometheusRule") | compact | join " " }}
{{- $given := .Values.env }}
{{- $replaced := dict }}
{{- range $given }}{{ $_ := set $replaced .name true }}{{ end }}
{{- range $name, $value := dict "HTTP_PROXY" .Values.proxy.http "HTTPS_PROXY" .Values.proxy.https "NO_PROXY" .Values.proxy.noProxy "KMOD_LOG_LEVEL" .Values.logLevel "KMOD_IMAGE_MIRROR" (trimSuffix "/" .Values.mirror) "KMOD_INSTALLED_MONITORING" $installed }}
{{- if and $value (not (hasKey $replaced $name)) }}{{ $given = append $given (dict "name" $name "value" $value) }}{{ end }}
{{- end }}
{{- range $given }}{{ $_ := set $replaced .name true }}{{ end }}
{{- $kept := list }}
{{- range $env }}
{{- if .value }}{{ $_ := set . "value" (include "kmod-operator.mirrored" (list .value $.Values.mirror)) }}{{ end }}
{{- if not (hasKey $replaced .name) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
"""  # noqa: E501 (a template's line cannot be broken)
_HELPERS = """{{- define "kmod-operator.mirrored" }}
{{- $image := first . }}{{ $mirror := last . | trimSuffix "/" }}
{{- if or (not $mirror) (hasPrefix (print $mirror "/") $image) }}{{ $image }}
{{- else if contains "/" $image }}{{ $mirror }}/{{ regexReplaceAll "REGISTRY" $image "" }}
{{- else }}{{ $mirror }}/library/{{ $image }}
{{- end }}
{{- end }}

{{- define "kmod-operator.leftByAnother" }}
{{- $found := dig "metadata" "annotations" dict (first .) }}{{ $release := last . }}
{{- $owner := print (get $found "meta.helm.sh/release-namespace") "/" (get $found "meta.helm.sh/release-name") }}
{{- $isAnothers := not (has $owner (list "/" (print $release.Namespace "/" $release.Name))) }}
{{- $isLeft := and $isAnothers (eq (get $found "DIGEST") (index . 1)) }}
{{- $isNotOurs := and (eq (dig "kind" "" (first .)) "Namespace") (ne $owner (print $release.Namespace "/" $release.Name)) }}
{{- if or $isLeft $isNotOurs }}true{{ end }}
{{- end }}
"""  # noqa: E501 (a template's line cannot be broken)
_NOTES = """{{{{- $namespace := eq .Release.Namespace "default" | ternary .Values.namespace .Release.Namespace }}}}
{{{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" (lookup "v1" "Namespace" "" $namespace) }}}}
{{{{- if or (ne .Release.Namespace "default") (and (lookup "v1" "Namespace" "" $namespace) (not $owner)) }}}}
Helm cannot label a namespace that it has not made, and the driver pods need this:

  kubectl label --overwrite namespace {{{{ $namespace }}}} {labels}
{{{{ end }}}}
Delete every ClusterPolicy, and wait for it to go, before you uninstall.
"""

_TEXT, _OBJECT, _SWITCH = {"type": "string"}, {"type": "object"}, {"type": "boolean"}
_TEXTS, _OBJECTS = _OBJECT | {"additionalProperties": _TEXT}, {"type": "array", "items": _OBJECT}


def _only(**fields: Json) -> Json:
    return {"type": "object", "additionalProperties": False, "properties": fields}


class _Value(NamedTuple):
    default: object
    schema: Json
    comment: str = ""


def _values(image: str) -> dict[str, _Value]:
    spec = manifests.deployment_spec(image)
    pod = spec["template"]["spec"]
    name, digest = _TEXT | {"minLength": 1}, _TEXT | {"pattern": "^(sha(256|512):[0-9a-f]+)?$"}
    parts = _only(registry=_TEXT, repository=name, tag=_TEXT, digest=digest) | {"required": ["repository"]}
    return {
        "image": _Value(
            image,
            {"anyOf": [name, parts]},
            "The chart that `make release` pushes names its image. In any other, name yours here,\n"
            "whole or as {registry, repository, tag, digest}.",
        ),
        "mirror": _Value("", _TEXT | {"pattern": mirror.MIRROR}, "The registry to pull every image from."),
        "namespace": _Value(
            DEFAULT_NAMESPACE,
            _TEXT,
            "Made and labelled by the chart, when the release itself is in the default namespace.",
        ),
        "replicas": _Value(spec["replicas"], {"type": "integer", "minimum": 0}),
        "imagePullSecrets": _Value([], _OBJECTS),
        "resources": _Value(pod["containers"][0]["resources"], _OBJECT),
        "tolerations": _Value([], _OBJECTS, "Beside those for the operator's own taints."),
        "nodeSelector": _Value(pod["nodeSelector"], _TEXTS),
        "affinity": _Value(pod["affinity"], _OBJECT),
        "priorityClassName": _Value(
            "", _TEXT, "With one, the scheduler may end other pods to make room for the operator."
        ),
        "podLabels": _Value({}, _TEXTS),
        "podAnnotations": _Value({}, _TEXTS),
        "env": _Value([], _OBJECTS, "As in a container. An entry replaces the chart's own of that name."),
        "proxy": _Value(
            {"http": "", "https": "", "noProxy": ""}, _only(http=_TEXT, https=_TEXT, noProxy=_TEXT), "For build Jobs."
        ),
        "logLevel": _Value("", {"enum": ["", "debug", "info", "warning", "error"]}, "By default, info."),
        "serviceMonitor": _Value(
            {"enabled": False, "labels": {}},
            _only(enabled=_SWITCH, labels=_TEXTS),
            "The chart's, with the labels that your Prometheus selects. Otherwise the operator makes its own.",
        ),
        "prometheusRule": _Value({"enabled": False, "labels": {}}, _only(enabled=_SWITCH, labels=_TEXTS), "Likewise."),
        "dashboard": _Value(
            {"enabled": False, "labels": {"grafana_dashboard": "1"}},
            _only(enabled=_SWITCH, labels=_TEXTS),
            "A ConfigMap for Grafana's sidecar.",
        ),
    }


def _values_file(values: dict[str, _Value]) -> str:
    def entry(name: str, value: _Value) -> str:
        return "".join(f"# {line}\n" for line in value.comment.splitlines()) + to_yaml([{name: value.default}])

    return "".join(entry(name, value) for name, value in values.items())


def _as_template(value: object) -> str:
    """A Go template's expression for the value."""
    if isinstance(value, dict):
        return f"dict {' '.join(f'{json.dumps(key)} ({_as_template(each)})' for key, each in value.items())}"
    if isinstance(value, list):
        return f"list {' '.join(f'({_as_template(each)})' for each in value)}"
    return "$image" if value == "<$image>" else json.dumps(value)


class _Expressions:
    """Marks that stand in for a template's expressions while YAML is written around them."""

    def __init__(self) -> None:
        self._all: list[str] = []

    def __call__(self, expression: str) -> str:
        self._all.append(expression)
        return f"EXPRESSION{len(self._all) - 1}"

    def filled_in(self, *objects: Json) -> str:
        return re.sub(r"EXPRESSION(\d+)", lambda mark: f"{{{{ {self._all[int(mark[1])]} }}}}", to_yaml(objects))


def _operator() -> str:
    expression = _Expressions()
    namespace = expression("quote $namespace")
    objects = manifests.operator_objects(namespace, "<$image>")
    deployment = objects[-1]["spec"]
    pod, (container,) = deployment["template"]["spec"], deployment["template"]["spec"]["containers"]
    variables = _VARIABLES.replace("list (ENV)", _as_template(container["env"]))
    deployment["replicas"] = expression(".Values.replicas")
    pod_labels = f"merge ({_as_template(SELECTOR)}) .Values.podLabels"
    metadata = f'merge (dict "labels" ({pod_labels})) (empty .Values.podAnnotations | ternary dict $annotations)'
    deployment["template"]["metadata"] = expression(f"toJson ({metadata})")
    for name in ("imagePullSecrets", "nodeSelector", "affinity", "priorityClassName"):
        pod[name] = expression(f"toJson .Values.{name}")
    pod["tolerations"] = expression(f"toJson (concat ({_as_template(pod['tolerations'])}) .Values.tolerations)")
    container["image"], container["env"] = expression("quote $image"), expression("toJson (concat $kept $given)")
    container["resources"] = expression("toJson .Values.resources")
    own_namespace = _kept(manifests.namespace_object(namespace), expression, "$namespace")
    return (
        variables
        + '{{- $annotations := dict "annotations" .Values.podAnnotations }}\n'
        + f'{{{{- if eq .Release.Namespace "default" }}}}\n{own_namespace}{{{{- end }}}}\n'
        + expression.filled_in(*objects)
    )


def _dashboard() -> str:
    expression = _Expressions()
    data = {f"{NAME}.json": expression('.Files.Get "dashboard.json" | quote')}
    config = manifest(kinds.CONFIG_MAP, f"{NAME}-dashboard", expression("quote $namespace"), data=data)
    config["metadata"]["labels"] = expression("toJson .Values.dashboard.labels")
    return f"{{{{- if .Values.dashboard.enabled }}}}\n{expression.filled_in(config)}{{{{- end }}}}\n"


def _monitoring(kind: Kind, value: str) -> str:
    """Not named as the operator's own, which Helm would refuse to take over."""
    expression = _Expressions()
    # An alert's summary has Prometheus's templates, which are not for Helm to fill in.
    spec = expression(json.dumps(json.dumps(monitoring.specs()[kind])))
    obj = manifest(kind, f"{NAME}-chart", expression("quote $namespace"), spec=spec)
    obj["metadata"]["labels"] = expression(f"toJson .Values.{value}.labels")
    return f"{{{{- if .Values.{value}.enabled }}}}\n{expression.filled_in(obj)}{{{{- end }}}}\n"


def _kept(obj: Json, expression: _Expressions, name: str = "") -> str:
    """The template of an object that an uninstall leaves, since policies or driver pods need it.

    Helm refuses an object that a release of another name has left. So one that is already as it should be is left out,
    as is any namespace that this release has not made.
    """
    digest = labels.short_hash(json.dumps(obj | {"metadata": obj["metadata"] | {"name": ""}}), 16)
    obj["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep", labels.CONFIG_HASH: digest}
    live = f'(lookup "{obj["apiVersion"]}" "{obj["kind"]}" "" {name or json.dumps(obj["metadata"]["name"])})'
    is_left = f'include "kmod-operator.leftByAnother" (list {live} "{digest}" .Release)'
    return f"{{{{- if not ({is_left}) }}}}\n{expression.filled_in(obj)}---\n{{{{- end }}}}\n"


def chart(image: str) -> dict[str, str]:
    about = {
        "apiVersion": "v2",
        "name": NAME,
        "description": crd.DESCRIPTION,
        "version": VERSION,
        "appVersion": VERSION,
    }
    values = _values(image)
    preamble = HEADER + _PREAMBLE.replace("LIMIT", str(labels.NAMESPACE_LIMIT))
    preamble = preamble.replace("CLEARABLE", " ".join(map(json.dumps, _CLEARABLE)))
    preamble = preamble.replace(
        "DEFAULTS", _as_template({name: each.default for name, each in values.items() if name not in _FIRST_VALUES})
    )
    # A parent chart passes "global" to every subchart.
    schema = _only(**{name: value.schema for name, value in values.items()}, **{"global": _OBJECT})
    namespace_labels = " ".join(f"{key}={value}" for key, value in manifests.NAMESPACE_LABELS.items())
    files = {
        "Chart.yaml": HEADER + to_yaml([about]),
        "values.yaml": _values_file(values),
        "values.schema.json": json.dumps(schema, indent=2) + "\n",
        "dashboard.json": json.dumps(dashboard.dashboard()) + "\n",
        # Under templates/ and not crds/, which Helm never upgrades.
        "templates/crd.yaml": HEADER + "".join(_kept(obj, _Expressions()) for obj in manifests.lasting_objects()),
        "templates/operator.yaml": preamble + _operator(),
        "templates/dashboard.yaml": preamble + _dashboard(),
        "templates/service-monitor.yaml": preamble + _monitoring(kinds.SERVICE_MONITOR, "serviceMonitor"),
        "templates/prometheus-rule.yaml": preamble + _monitoring(kinds.PROMETHEUS_RULE, "prometheusRule"),
        "templates/_helpers.tpl": _HELPERS.replace("REGISTRY", mirror.REGISTRY).replace("DIGEST", labels.CONFIG_HASH),
        "templates/NOTES.txt": _NOTES.format(labels=namespace_labels),
    }
    return {f"config/helm/{name}": text for name, text in files.items()}
