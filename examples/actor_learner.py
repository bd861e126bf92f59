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

STATES = 8
ROUNDS = 40
BEST_ACTIONS = torch.arange(STATES) * 3 % STATES  # what the policy has to find out


class Player:
    def __init__(self):
        self.random = torch.Generator().manual_seed(mpirpc.get_worker_info().id)
        self.logits = None

    def set_policy(self, logits):
        self.logits = logits

    def play(self):
        states = torch.randint(STATES, (128,), generator=self.random)
        actions = torch.multinomial(self.logits[states].softmax(1), 1, generator=self.random)[:, 0]
        return states, actions, (actions == BEST_ACTIONS[states]).float()

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


def play_round(actors, logits):
    """The games of the actors that are still there, and those actors."""
    while actors:
        try:
            # Each actor takes its calls in order, so it has the new policy before it plays.
            sent, games = actors.rpc_async().set_policy(logits), actors.rpc_async().play()
            return torch.futures.wait_all([sent, games])[1], actors
        except mpirpc.WorkerLostError as error:
            lost = ", ".join(actor.owner().name for actor in set(actors) - set(actors.alive()))
            print(f"going on without {lost}: {error}")
            actors = actors.alive()
    raise SystemExit("no actor is left")


def learn(workers, kill_actor):
    actors = mpirpc.ActorGroup(workers, Player)
    logits = torch.zeros(STATES, STATES, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.2)
    for number in range(ROUNDS):
        if kill_actor and number == ROUNDS // 4:
            actors[-1].rpc_async().crash()
        results, actors = play_round(actors, logits.detach())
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
