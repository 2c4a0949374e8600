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

TASK = "Find out which city order A-17 was sent to. Then tell me the weather in that city."
calls = []


def get_order_city(order_id: str) -> str:
    """Get the city that an order was sent to."""
    calls.append(order_id)
    return "Lisbon"


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    calls.append(city)
    return "23 degrees and windy"


TOOLS = [get_order_city, get_weather]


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
    return calls == ["A-17", "Lisbon"] and "23" in answer


if __name__ == "__main__":
    results = [finishes(framework) for framework in (openai_agents, pydantic_ai, langchain)]
    sys.exit(not all(results))
