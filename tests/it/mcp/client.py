"""The official client. argv is a URL and a token, or a command. Each line of input is a call."""

import json
import os
import sys

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


async def main(first, *rest):
    if first.startswith("http://"):
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {rest[0]}"}, timeout=120)
        server = streamable_http_client(first, http_client=http)
    else:
        server = StdioServerParameters(command=first, args=list(rest), env=dict(os.environ))
    async with Client(server) as client:
        tools = (await client.list_tools()).tools
        print(json.dumps({tool.name: tool.input_schema for tool in tools}), flush=True)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            result = await client.call_tool(*json.loads(line))
            texts = [item.text for item in result.content]
            print(json.dumps({"isError": result.is_error, "texts": texts}), flush=True)


anyio.run(main, *sys.argv[1:])
