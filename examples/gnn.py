"""A small graph neural network that ranks configs, for tile or layout, in plain PyTorch.

    python examples/gnn.py --collection layout_xla_random --epochs 20 --submission submission.csv

It trains on train, prints its scores on valid, and writes a submission for test.
"""

import argparse

import torch
from torch import nn

import tile_assets as ta
from tile_assets.torch import BatchLoader

OPCODES = 256


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs))


def sums(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owners, rows)


def means(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return sums(rows, owners, count) / owners.bincount(minlength=count).clamp(min=1)[:, None]


class Ranker(nn.Module):
    """Messages pass once a graph, and its configs meet the result. Lower outputs are faster."""

    def __init__(self, columns: dict[str, list[str]], width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.opcode = nn.Embedding(OPCODES, width)
        self.node = mlp(len(columns["node_feat"]), width, width)
        self.layers = nn.ModuleList(mlp(3 * width, width, width) for _ in range(layers))
        self.config = mlp(
            len(columns.get("config_feat") or columns["node_config_feat"]), width, width
        )
        self.cost = mlp(width, width, 1)

    def forward(self, batch: dict) -> torch.Tensor:
        nodes = self.node(batch["node_feat"]) + self.opcode(batch["node_opcode"])
        senders, receivers, graphs = batch["senders"], batch["receivers"], len(batch["n_node"])
        for layer in self.layers:
            operands = means(nodes[senders], receivers, len(nodes))
            consumers = means(nodes[receivers], senders, len(nodes))
            nodes = nodes + layer(torch.cat([nodes, operands, consumers], 1))
        if "config_feat" in batch:  # A tile size is for the whole kernel.
            kernels = means(nodes, torch.repeat_interleave(batch["n_node"]), graphs)
            return self.cost(kernels[:, None] * self.config(batch["config_feat"]))[..., 0]
        # A program costs the sum of what each configurable node costs with its layout.
        chosen = nodes[batch["node_config_ids"], None] * self.config(batch["node_config_feat"])
        owners = torch.repeat_interleave(batch["n_config_node"])
        return sums(self.cost(chosen)[..., 0], owners, graphs)


def pairwise_loss(costs: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
    """Padding has the rank -1, and is in no pair."""
    is_faster = (ranks[:, :, None] < ranks[:, None, :]) & (ranks[:, :, None] >= 0)
    losses = nn.functional.softplus(costs[:, :, None] - costs[:, None, :])
    return losses[is_faster].sum() / is_faster.sum().clamp(min=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collection", default="tile_xla")
    parser.add_argument("--out", help="the tables")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--submission", help="the CSV file to write")
    arguments = parser.parse_args()
    where = {"collection": arguments.collection, "out": arguments.out}
    shape = {"hops": 1, "graphs": 2} if arguments.collection.startswith("layout") else {}

    torch.manual_seed(0)
    train = ta.GraphBatches("train", **where, **shape, dedupe=True, scale="standard")
    model = Ranker(train.columns)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)
    for _ in range(arguments.epochs):
        for batch in BatchLoader(train):
            optimizer.zero_grad()
            pairwise_loss(model(batch), batch["label_rank"]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        schedule.step()

    @torch.no_grad()
    def predict(split: str):
        every = ta.GraphBatches(split, **where, **shape, every_config=True, scale=train.scaling)
        return ta.to_predictions((batch, model(batch)) for batch in BatchLoader(every))

    print(ta.score(predict("valid"), **where))
    if arguments.submission:
        print(ta.write_submission(predict("test"), arguments.submission, **where))


if __name__ == "__main__":
    main()
