"""Three agent frameworks, each given only a base URL and a model's name, finish a task that takes two tools in turn.

usage: python real_agents.py BASE_URL MODEL, in an environment that has the frameworks
"""

import sys

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider as PydanticProvider

# Granite 350M must be told the order. Otherwise it makes both calls at once, and invents the second's argument.
TASK = "What is the account balance of the user named Ann? Look up her id first."
calls = []


def get_user_id(name: str) -> str:
    """Look up a user's id from their name."""
    calls.append(name)
    return "u-4821"


def get_balance(user_id: str) -> str:
    """Get the account balance for a user id."""
    calls.append(user_id)
    return "23 euros"


TOOLS = [get_user_id, get_balance]


def openai_agents(url, model):
    agent = Agent(name="assistant", model=model, tools=list(map(function_tool, TOOLS)))
    config = RunConfig(model_provider=OpenAIProvider(base_url=url, api_key="none"), tracing_disabled=True)
    return Runner.run_sync(agent, TASK, run_config=config).final_output


def pydantic_ai(url, model):
    provider = PydanticProvider(base_url=url, api_key="none")
    return PydanticAgent(OpenAIResponsesModel(model, provider=provider), tools=TOOLS).run_sync(TASK).output


def langchain(url, model):
    agent = create_agent(ChatOpenAI(base_url=url, api_key="none", model=model), TOOLS)
    return agent.invoke({"messages": [{"role": "user", "content": TASK}]})["messages"][-1].text


def finishes(framework):
    calls.clear()
    answer = framework(*sys.argv[1:])
    print(f"{framework.__name__}: {calls}, {answer!r}")
    return calls == ["Ann", "u-4821"] and "23" in answer


if __name__ == "__main__":
    results = [finishes(framework) for framework in (openai_agents, pydantic_ai, langchain)]
    sys.exit(not all(results))
