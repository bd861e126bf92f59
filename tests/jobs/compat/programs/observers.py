"""REINFORCE: observers walk a corridor, and call the agent back for each action."""

import torch
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.rpc import RRef, remote, rpc_async, rpc_sync

LENGTH = 7


def call_method(method, rref, *args):
    return method(rref.local_value(), *args)


class Observer:
    def __init__(self):
        self.id = rpc.get_worker_info().id

    def run_episode(self, agent, steps):
        place = LENGTH // 2
        for _ in range(steps):
            state = nn.functional.one_hot(torch.tensor(place), LENGTH).float()
            action = rpc_sync(agent.owner(), call_method, (Agent.act, agent, self.id, state))
            place = min(max(place + 2 * action - 1, 0), LENGTH - 1)
            agent.rpc_sync().reward(self.id, place / LENGTH)


class Agent:
    def __init__(self, world_size):
        self.policy = nn.Sequential(nn.Linear(LENGTH, 8), nn.ReLU(), nn.Linear(8, 2))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr=0.05)
        workers = [rpc.get_worker_info(f"observer{rank}") for rank in range(1, world_size)]
        self.observers = [remote(worker, Observer) for worker in workers]
        self.dice = {worker.id: torch.Generator().manual_seed(worker.id) for worker in workers}

    def act(self, observer, state):
        chances = self.policy(state).softmax(0)
        action = torch.multinomial(chances, 1, generator=self.dice[observer]).item()
        self.choices[observer].append((state, action))
        return action

    def reward(self, observer, reward):
        self.rewards[observer].append(reward)

    def run_episode(self):
        self.choices = {observer: [] for observer in self.dice}
        self.rewards = {observer: [] for observer in self.dice}
        calls = [
            rpc_async(
                observer.owner(), call_method, (Observer.run_episode, observer, RRef(self), 8)
            )
            for observer in self.observers
        ]
        for call in calls:
            call.wait()
        states, actions = zip(*(c for made in self.choices.values() for c in made), strict=True)
        rewards = torch.tensor(list(self.rewards.values()))
        returns = rewards.flip(1).cumsum(1).flip(1)
        advantages = (returns - returns.mean(0)).flatten()
        logits = self.policy(torch.stack(states))
        surprise = nn.functional.cross_entropy(logits, torch.tensor(actions), reduction="none")
        self.optimizer.zero_grad()
        (surprise * advantages).sum().backward()
        self.optimizer.step()
        return rewards.sum().item()


def run(rank, world_size, output):
    rpc.init_rpc(f"observer{rank}" if rank else "agent", rank=rank, world_size=world_size)
    if rank == 0:
        torch.manual_seed(0)
        agent = Agent(world_size)
        rewards = [agent.run_episode() for _ in range(6)]
        torch.save([rewards, agent.policy.state_dict()], output)
    rpc.shutdown()


def main(output):
    mp.spawn(run, args=(3, output), nprocs=3)
