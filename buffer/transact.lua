-- Runs writes only if every guard still reads as expected.
-- ARGV: the number of guards; then each guard as (expected, word count, words...); then each write as
-- (word count, words...). A missing value reads as ''.
local at = 2

local function run()
  local count = tonumber(ARGV[at])
  local reply = redis.call(unpack(ARGV, at + 1, at + count))
  at = at + count + 1
  return reply
end

for _ = 1, tonumber(ARGV[1]) do
  local expected = ARGV[at]
  at = at + 1
  if tostring(run() or '') ~= expected then return 0 end
end
while at <= #ARGV do run() end
return 1
