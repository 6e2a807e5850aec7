"""Train a small graph neural network in plain PyTorch, score it on valid, and rank test.

tile-assets build --feature node_costs --feature choice_costs
python examples/gnn.py --collection layout_xla_random --epochs 20 --submission submission.csv
"""

import click
import torch
from torch import nn

import tile_assets as ta
from tile_assets.torch import BatchLoader

# The arrays that describe a node and a config. A batch has those of its kind and its features.
NODES, CONFIGS = ("node_feat", "node_extra"), ("config_feat", "node_config_feat", "choice_extra")


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs))


def joined(batch: dict, names: tuple[str, ...]) -> torch.Tensor:
    return torch.cat([batch[name] for name in names if name in batch], -1).nan_to_num()


def sums(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owners, rows)


def means(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return sums(rows, owners, count) / owners.bincount(minlength=count).clamp(min=1)[:, None]


class Ranker(nn.Module):
    """Messages pass once a graph, and its configs meet the result. Lower outputs are faster."""

    def __init__(self, columns: dict[str, list[str]], width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.opcode = nn.Embedding(256, width)
        self.node = mlp(sum(len(columns.get(name, ())) for name in NODES), width, width)
        self.layers = nn.ModuleList(mlp(3 * width, width, width) for _ in range(layers))
        self.config = mlp(sum(len(columns.get(name, ())) for name in CONFIGS), width, width)
        self.cost = mlp(width, width, 1)

    def forward(self, batch: dict) -> torch.Tensor:
        nodes = self.node(joined(batch, NODES)) + self.opcode(batch["node_opcode"])
        configs = self.config(joined(batch, CONFIGS))
        senders, receivers, graphs = batch["senders"], batch["receivers"], len(batch["n_node"])
        for layer in self.layers:
            operands = means(nodes[senders], receivers, len(nodes))
            consumers = means(nodes[receivers], senders, len(nodes))
            nodes = nodes + layer(torch.cat([nodes, operands, consumers], 1))
        if "config_feat" in batch:  # A tile size is for the whole kernel.
            kernels = means(nodes, torch.repeat_interleave(batch["n_node"]), graphs)
            return self.cost(kernels[:, None] * configs)[..., 0]
        # A program costs the sum of what each configurable node costs with its layout.
        costs = self.cost(nodes[batch["node_config_ids"], None] * configs)[..., 0]
        return sums(costs, torch.repeat_interleave(batch["n_config_node"]), graphs)


def pairwise_loss(costs: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
    """Padding has the rank -1, and is in no pair."""
    is_faster = (ranks[:, :, None] < ranks[:, None, :]) & (ranks[:, :, None] >= 0)
    losses = nn.functional.softplus(costs[:, :, None] - costs[:, None, :])
    return losses[is_faster].sum() / is_faster.sum().clamp(min=1)


@click.command(help=__doc__.splitlines()[0])
@click.option("--collection", default="tile_xla")
@click.option("--out", help="The tables.")
@click.option("--epochs", default=20)
@click.option("--submission", help="The CSV file to write.")
def main(collection: str, out: str | None, epochs: int, submission: str | None) -> None:
    where = {"collection": collection, "out": out}
    shape = {"hops": 1, "graphs": 2} if collection.startswith("layout") else {}
    segments = {"segment_nodes": 500, "segments": 2}  # A large graph is trained on in parts.
    train = ta.GraphBatches("train", **where, **shape, **segments, dedupe=True, scale="standard")
    torch.manual_seed(0)
    model = Ranker(train.columns)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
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
    if submission:
        print(ta.write_submission(predict("test"), submission, **where))


if __name__ == "__main__":
    main()
