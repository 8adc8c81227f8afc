{{- define "kmod-operator.mirrored" }}
{{- $image := first . }}{{ $mirror := last . | trimSuffix "/" }}
{{- if or (not $mirror) (hasPrefix (print $mirror "/") $image) }}{{ $image }}
{{- else if contains "/" $image }}{{ $mirror }}/{{ regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $image "" }}
{{- else }}{{ $mirror }}/library/{{ $image }}
{{- end }}
{{- end }}

{{- define "kmod-operator.leftByAnother" }}
{{- $found := dig "metadata" "annotations" dict (first .) }}{{ $release := last . }}
{{- $owner := print (get $found "meta.helm.sh/release-namespace") "/" (get $found "meta.helm.sh/release-name") }}
{{- $isAnothers := not (has $owner (list "/" (print $release.Namespace "/" $release.Name))) }}
{{- $isLeft := and $isAnothers (eq (get $found "kmod.intel.com/config-hash") (index . 1)) }}
{{- $isNotOurs := and (eq (dig "kind" "" (first .)) "Namespace") (ne $owner (print $release.Namespace "/" $release.Name)) }}
{{- if or $isLeft $isNotOurs }}true{{ end }}
{{- end }}
