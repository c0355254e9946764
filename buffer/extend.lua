-- Extends the leases that are still held, and returns the chains whose leases are not.
-- ARGV: seconds, then (chain, token) pairs.
local tokens, leased, evaluating = unpack(KEYS)
local now = redis.call('TIME')
local deadline = now[1] + now[2] / 1e6 + tonumber(ARGV[1])
local lost = {}
for at = 2, #ARGV, 2 do
  if redis.call('HGET', tokens, ARGV[at]) == ARGV[at + 1] then
    redis.call('ZADD', leased, 'XX', deadline, ARGV[at])
    redis.call('ZADD', evaluating, 'XX', deadline, ARGV[at])
  else
    lost[#lost + 1] = ARGV[at]
  end
end
return lost
