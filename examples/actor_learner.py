"""Actors play a guessing game with the learner's policy, and the learner improves it (REINFORCE).

    mpiexec -n 4 python examples/actor_learner.py

With Open MPI's fault tolerance, the job finishes even though an actor is killed on the way:

    mpiexec --with-ft ulfm -n 4 python examples/actor_learner.py --kill-actor
"""

import argparse
import os
import signal

import torch

import mpirpc
from mpirpc.errors import WorkerLostError

STATES = 8
ROUNDS = 40
BEST_ACTIONS = torch.arange(STATES) * 3 % STATES  # what the policy has to find out


class Actor:
    def __init__(self, seed):
        self.random = torch.Generator().manual_seed(seed)

    def play(self, logits):
        states = torch.randint(STATES, (128,), generator=self.random)
        actions = torch.multinomial(logits[states].softmax(1), 1, generator=self.random)[:, 0]
        return states, actions, (actions == BEST_ACTIONS[states]).float()

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


def learn(workers, kill_actor):
    actors = {worker.name: mpirpc.remote(worker, Actor, args=(worker.id,)) for worker in workers}
    logits = torch.zeros(STATES, STATES, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.2)
    for number in range(ROUNDS):
        if kill_actor and number == ROUNDS // 4:
            actors[workers[-1].name].rpc_async().crash()
        games = {name: actor.rpc_async().play(logits.detach()) for name, actor in actors.items()}
        results = []
        for name, game in games.items():
            try:
                results.append(game.wait())
            except WorkerLostError as error:
                print(f"round {number}: going on without {name}: {error}")
                del actors[name]
        if not results:
            raise SystemExit("no actor is left")
        states, actions, rewards = map(torch.cat, zip(*results, strict=True))
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * logits.log_softmax(1)[states, actions]).mean().backward()
        optimizer.step()

    assert torch.equal(logits.argmax(1), BEST_ACTIONS), "the policy has not learnt the game"
    print(f"reward {rewards.mean():.2f} with {len(actors)} of {len(workers)} actors")


def main():
    parser = argparse.ArgumentParser(description="An actor-learner loop.")
    parser.add_argument("--kill-actor", action="store_true", help="needs mpiexec --with-ft ulfm")
    options = parser.parse_args()
    mpirpc.init_rpc()
    learner, *others = mpirpc.workers()
    if mpirpc.get_worker_info() == learner:
        learn(others or [learner], options.kill_actor)
    mpirpc.shutdown()


if __name__ == "__main__":
    main()
