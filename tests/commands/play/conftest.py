"""Fixtures for the tests that talk to the player's server."""

import threading

import pytest

from litloom.lit_models import Simulator
from support.player import Client, serving, turning_simulator


@pytest.fixture
def server(rooms_model):
    with serving(turning_simulator(rooms_model), rooms_model, max_tabs=2) as server:
        yield server


@pytest.fixture
def tab(server):
    with Client(server) as client:
        client.connect().picture()
        yield client


@pytest.fixture
def actions(monkeypatch):
    """Every action that is stepped. A step waits for `actions.gate`."""

    class Actions(list):
        gate = threading.Semaphore(1000)

    taken, step = Actions(), Simulator.step

    def noted(self, action, prompt):
        taken.append(action)
        assert taken.gate.acquire(timeout=30)
        return step(self, action, prompt)

    monkeypatch.setattr(Simulator, "step", noted)
    return taken
