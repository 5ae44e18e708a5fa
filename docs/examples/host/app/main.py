"""A FastAPI service that hosts a federated job under /fl, with its own keys, plan and records.

API_KEYS=key0=site0,key1=site1,key2=site2 uvicorn app.main:api
kernelyard join http://127.0.0.1:8000/fl job.yaml --token key0 --share 0/3
"""

import os

from fastapi import FastAPI

import kernelyard as ky

SITES = dict(pair.split("=") for pair in os.environ["API_KEYS"].split(","))
commits = []


def authenticate(request):
    return SITES.get(request.headers.get("Authorization", "").removeprefix("Bearer "))


container = ky.build_container(ky.load_settings("job.yaml"))
container.authenticator.override(authenticate)
container.plan.override(lambda iteration: {"epochs": 5, "learning_rate": 0.3 * 0.98**iteration})
container.on_commit.override(lambda commit: commits.append(commit.record))
service = container.service()

api = FastAPI(lifespan=service.lifespan)
api.add_middleware(container.cost_middleware)
api.mount("/fl", service)


@api.get("/commits")
def list_commits():
    return commits
