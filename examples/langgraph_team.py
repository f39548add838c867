"""An unmodified LangGraph graph with latent memory: only the base URL and the model names are latenthive's.

pip install langgraph langchain-openai
python examples/langgraph_team.py http://127.0.0.1:8000/v1 "My card has not arrived."
"""

import asyncio
import os
import sys
from functools import partial

from langchain_core.messages import SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

PROMPTS = {
    "assistant": "Solve the task. Reply with the answer alone.",
    "user_proxy": "Check the assistant's reply. Reply with the right answer alone.",
}


async def speak(model: ChatOpenAI, prompt: str, state: MessagesState) -> MessagesState:
    return {"messages": [await model.ainvoke([SystemMessage(prompt), *state["messages"]])]}


async def answer(url: str, key: str, questions: list[str], prompts: dict[str, str] = PROMPTS) -> list[str]:
    graph, previous = StateGraph(MessagesState), START
    for role, prompt in prompts.items():
        model = ChatOpenAI(model=f"latenthive/{role}", base_url=url, api_key=key)
        graph.add_node(role, partial(speak, model, prompt)).add_edge(previous, role)
        previous = role
    states = await graph.compile().abatch([{"messages": [("user", question)]} for question in questions])
    return [state["messages"][-1].text for state in states]


if __name__ == "__main__":
    print(*asyncio.run(answer(sys.argv[1], os.environ["LATENTHIVE_API_KEY"], sys.argv[2:])), sep="\n")
