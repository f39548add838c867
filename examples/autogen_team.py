"""An unmodified AutoGen team with latent memory: only the base URL and the model names are latenthive's.

pip install autogen-agentchat 'autogen-ext[openai]'
python examples/autogen_team.py http://127.0.0.1:8000/v1 "My card has not arrived."
"""

import asyncio
import os
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import ModelInfo
from autogen_ext.models.openai import OpenAIChatCompletionClient

PROMPTS = {
    "assistant": "Solve the task. Reply with the answer alone.",
    "user_proxy": "Check the assistant's reply. Reply with the right answer alone.",
}
INFO = ModelInfo(vision=False, function_calling=False, json_output=False, structured_output=False, family="unknown")


async def answer(url: str, key: str, questions: list[str], prompts: dict[str, str] = PROMPTS) -> list[str]:
    clients = {
        role: OpenAIChatCompletionClient(model=f"latenthive/{role}", base_url=url, api_key=key, model_info=INFO)
        for role in prompts
    }

    async def play(question: str) -> str:
        agents = [AssistantAgent(role, clients[role], system_message=prompt) for role, prompt in prompts.items()]
        result = await RoundRobinGroupChat([*agents], max_turns=len(agents)).run(task=question)
        return result.messages[-1].to_text()

    try:
        return await asyncio.gather(*map(play, questions))
    finally:
        for client in clients.values():
            await client.close()


if __name__ == "__main__":
    print(*asyncio.run(answer(sys.argv[1], os.environ["LATENTHIVE_API_KEY"], sys.argv[2:])), sep="\n")
