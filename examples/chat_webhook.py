"""Posts each incident to a chat, through a Slack-style incoming webhook.

    CHAT_WEBHOOK_URL=https://... python examples/chat_webhook.py

While it runs, `raywatch drill chatty crash` makes an incident.
"""

import argparse
import html
import json
import os
import time
import urllib.request

import ray.train
import ray.train.torch
import torch

import raywatch

LONGEST_TEXT = 3000


def post(url, incident):
    """It runs on the driver, in a thread of its own, so a chat that is slow or down holds up no training."""
    heading = f"{incident.run} needs a person" if incident.needs_person else incident.run
    # An incident quotes the run's own errors. Escaped and sent as plain text, they cannot ping, link or format.
    text = html.escape(f"{heading}\n{incident}", quote=False)[:LONGEST_TEXT]
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    body = json.dumps({"text": text, "mrkdwn": False, "blocks": [block]}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    urllib.request.urlopen(request, timeout=10).close()


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.steps(config["steps"]):
        features = torch.randn(32, 8)
        loss = torch.nn.functional.mse_loss(model(features), features.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.1)  # Leaves time for a drill.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--name", default="chatty")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="an absolute path or a bucket")
    args = parser.parse_args()
    # The address is a secret, and a command line can be read by every user of the machine.
    url = os.environ.get("CHAT_WEBHOOK_URL", "")
    if not url.startswith(("https://", "http://")):
        parser.error("set CHAT_WEBHOOK_URL to your chat's incoming webhook, starting with https://")

    raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"steps": args.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
        watch_config=raywatch.WatchConfig(on_incident=lambda incident: post(url, incident)),
    ).fit()


if __name__ == "__main__":
    main()
