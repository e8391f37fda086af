"""The two pools' Deployments. Only their `scale` is touched, so the role can be that narrow."""

from typing import Any

from baton.errors import SetupError
from baton.protocol.messages import Role
from baton_planner.options import ClusterOptions

try:
    from kubernetes import client, config
    from urllib3.exceptions import HTTPError
except ModuleNotFoundError:
    raise SetupError("The planner needs Baton's [kubernetes] extra: install it.") from None

TIMEOUT_S = 10


class ClusterError(Exception):
    """The API server did not do as asked, and may the next time."""


class Deployments:
    def __init__(self, options: ClusterOptions) -> None:
        try:
            config.load_incluster_config()
        except config.ConfigException:
            try:
                config.load_kube_config()
            except config.ConfigException:
                raise SetupError("No cluster: run the planner in one, or set KUBECONFIG.") from None
        self._api = client.AppsV1Api()
        self._namespace = options.namespace
        self._names = {"prefill": options.prefill_deployment, "decode": options.decode_deployment}

    def size(self, role: Role) -> int:
        scale = self._call(self._api.read_namespaced_deployment_scale, role)
        return int(scale.spec.replicas or 0)

    def resize(self, role: Role, size: int) -> None:
        """Kubernetes sends the workers that it removes SIGTERM, on which they drain.

        A server-side apply makes the planner an owner of the field even when the size stays, so
        Helm does not reset it on leaving it out.
        """
        scale = {
            "apiVersion": "autoscaling/v1",
            "kind": "Scale",
            "metadata": {"name": self._names[role], "namespace": self._namespace},
            "spec": {"replicas": size},
        }
        self._call(
            self._api.patch_namespaced_deployment_scale,
            role,
            body=scale,
            field_manager="baton-planner",
            force=True,
            _content_type="application/apply-patch+yaml",
        )

    def _call(self, method: Any, role: Role, **arguments: Any) -> Any:
        name = f"{self._namespace}/{self._names[role]}"
        try:
            return method(
                self._names[role], self._namespace, _request_timeout=TIMEOUT_S, **arguments
            )
        except client.ApiException as error:
            if error.status == 404:
                advice = f"check --namespace and --{role}-deployment"
                raise SetupError(f"There is no Deployment {name}: {advice}.") from None
            if error.status == 403:
                advice = "allow `get` and `patch` on its deployments/scale"
                raise SetupError(f"The planner may not scale {name}: {advice}.") from None
            raise ClusterError(f"{name}: {error.status} {error.reason}") from error
        except HTTPError as error:
            raise ClusterError(f"{name}: {error}") from error
