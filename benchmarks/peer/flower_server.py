"""Flower's fastest server: its older gRPC path, raw float32, no logs and no evaluation.

Arguments: PORT DEVICES ROUNDS THREADS
"""

import sys

import numpy as np
from flwr.common import FitIns, Parameters
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

from benchmarks.peer.certificates import certificates


class Average(FedAvg):
    def __init__(self, devices):
        super().__init__(fraction_evaluate=0.0)
        self._devices = devices

    def initialize_parameters(self, client_manager):
        print("listening", flush=True)
        return Parameters([], "")

    def configure_fit(self, server_round, parameters, client_manager):
        client_manager.wait_for(self._devices)
        order = FitIns(parameters, {})
        return [(client, order) for client in client_manager.all().values()]

    def aggregate_fit(self, server_round, results, failures):
        uploads = [np.frombuffer(each.parameters.tensors[0], np.float32) for _, each in results]
        return Parameters([np.mean(uploads, axis=0).tobytes()], ""), {}


if __name__ == "__main__":
    port, devices, rounds, threads = map(int, sys.argv[1:])
    server = Server(client_manager=SimpleClientManager(), strategy=Average(devices))
    server.set_max_workers(threads)
    start_server(
        server_address=f"127.0.0.1:{port}",
        server=server,
        config=ServerConfig(rounds),
        certificates=certificates(),
    )
