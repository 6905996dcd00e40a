"""Agents, their uploaded code, and the skills that a job can give them."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request

from trialyard.agents.catalog import DEFAULT_AGENT, Catalog
from trialyard.agents.harbor_release import HARBOR_VERSION
from trialyard.api.context import ARCHIVE_BODY, Ctx, Limit, guarded_router, require_scope
from trialyard.api.uploads import read_upload, receive, spool
from trialyard.domain.errors import SetupError
from trialyard.domain.jobs.agent_code import AgentCode
from trialyard.domain.jobs.pins import Skill
from trialyard.domain.jobs.profiles import PROFILE_NAME
from trialyard.domain.resources import Agent, Page, Scope
from trialyard.formats.uploads import pack_agent_code, pack_skills
from trialyard.store.postgres.database import page

router = guarded_router("agents")


@router.get("/agents")
async def list_agents(
    context: Ctx, limit: Limit = 100, cursor: Annotated[str | None, Query(pattern=PROFILE_NAME)] = None
) -> Page[Agent]:
    """List the agents that a job can name, with their options."""
    catalog = Catalog(context.settings)
    names = [name for name in catalog.names() if name > (cursor or "")][: limit + 1]
    return page([_describe(catalog, name) for name in names], names, limit)


def _describe(catalog: Catalog, name: str) -> Agent:
    try:
        profile = catalog.get(name)
    except SetupError as error:
        return Agent(name=name, problem=str(error))
    transports = profile.mcp.transports if profile.mcp else []
    derived = {"default": name == DEFAULT_AGENT, "mcp_transports": transports, "skills": bool(profile.skills)}
    return Agent(**dict(profile) | derived, aliases=catalog.aliases(name))


@router.post("/skills", status_code=201, dependencies=[require_scope(Scope.SUBMIT)], openapi_extra=ARCHIVE_BODY)
async def push_skills(request: Request, context: Ctx) -> Page[Skill]:
    """Upload a tar, tar.gz or zip of one skill or a folder of skills. A job names them by digest."""
    with spool(context.settings) as upload:
        await receive(request, upload)
        packed = await read_upload(request, context, upload, partial(pack_skills, upload))
    await context.store.skills.add(packed)
    return Page(items=[each.skill for each in packed], next=None)


@router.post("/agent-code", status_code=201, dependencies=[require_scope(Scope.SUBMIT)], openapi_extra=ARCHIVE_BODY)
async def push_agent_code(request: Request, context: Ctx) -> AgentCode:
    """Upload a tar, tar.gz or zip of the folder that a Python agent is imported from. A job names it by digest."""
    with spool(context.settings) as upload:
        await receive(request, upload)
        packed = await read_upload(request, context, upload, partial(pack_agent_code, upload, HARBOR_VERSION))
    await context.store.agent_code.add(packed)
    return packed.code
