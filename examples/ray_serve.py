"""Replicas of one model on Ray Serve, which routes among them, restarts them and spreads them over machines.

    pip install ".[serve]" "ray[serve]"
    python examples/ray_serve.py HuggingFaceTB/SmolLM2-135M-Instruct --replicas 2

Requests with the same `X-Session-Id` header go to the same replica, which has their prefix in its cache.
"""

import argparse
import os

import ray
import torch
from ray import serve

import stretto
from stretto.server import App, Limits

ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"


@serve.ingress()
class Replica:
    def __init__(self, model: str, keys: list[str], cache_bytes: int | None) -> None:
        self._served = App(stretto.Engine(model, cache_bytes=cache_bytes), model, api_keys=keys)

    def __serve_build_asgi_app__(self) -> App:
        return self._served

    def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._served.fault is not None:
            raise self._served.fault


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name, or a folder that every machine has")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--cache-bytes", type=int, help="for each replica")
    options = parser.parse_args()
    keys = [os.environ["STRETTO_API_KEY"]] if "STRETTO_API_KEY" in os.environ else []

    ray.init(include_dashboard=False)  # It joins the cluster that RAY_ADDRESS names, or else starts its own.
    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    deployment = serve.deployment(
        Replica,
        num_replicas=options.replicas,
        ray_actor_options={"num_gpus": int(torch.cuda.is_available())},
        max_ongoing_requests=Limits().queue,  # Ray's default of a few would leave the batches nearly empty.
        max_queued_requests=Limits().queue,
        request_router_config={"request_router_class": ROUTER},
        logging_config={"enable_access_log": False},
    )
    serve.run(deployment.bind(options.model, keys, options.cache_bytes), blocking=True)


if __name__ == "__main__":
    main()
