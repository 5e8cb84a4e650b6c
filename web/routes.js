// Asks ComfyUI's server.
import { api } from "../../scripts/api.js";

/** A refusal is thrown, with its HTTP `status`. */
export async function ask(route, options) {
  const reply = await api.fetchApi(route, options);
  const data = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(data.error), { status: reply.status });
  return data;
}
