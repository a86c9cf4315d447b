package trivium.interop;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonDeserializer;
import com.google.gson.JsonPrimitive;
import com.google.gson.JsonSerializer;
import com.google.gson.ToNumberPolicy;
import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.LongString;
import java.util.Date;
import java.util.HexFormat;

/** A message as JSON: the body in hex, the timestamp in seconds, property names in snake case. */
record Message(String key, byte[] body, BasicProperties.Builder properties) {
    private static final HexFormat HEX = HexFormat.of();

    private static final JsonSerializer<byte[]> WRITE_BYTES =
            (bytes, type, context) -> new JsonPrimitive(HEX.formatHex(bytes));
    private static final JsonDeserializer<byte[]> READ_BYTES =
            (json, type, context) -> HEX.parseHex(json.getAsString());
    private static final JsonSerializer<Date> WRITE_DATE =
            (date, type, context) -> new JsonPrimitive(date.getTime() / 1000);
    private static final JsonDeserializer<Date> READ_DATE =
            (json, type, context) -> new Date(json.getAsLong() * 1000);
    private static final JsonSerializer<LongString> WRITE_TEXT =
            (text, type, context) -> new JsonPrimitive(text.toString());

    private static final Gson GSON = new GsonBuilder()
            .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
            .setObjectToNumberStrategy(ToNumberPolicy.LONG_OR_DOUBLE)
            .registerTypeAdapter(byte[].class, WRITE_BYTES)
            .registerTypeAdapter(byte[].class, READ_BYTES)
            .registerTypeAdapter(Date.class, WRITE_DATE)
            .registerTypeAdapter(Date.class, READ_DATE)
            .registerTypeHierarchyAdapter(LongString.class, WRITE_TEXT)
            .create();

    static Message fromDelivery(Delivery delivery) {
        String key = delivery.getEnvelope().getRoutingKey();
        return new Message(key, delivery.getBody(), delivery.getProperties().builder());
    }

    static Message fromJson(String json) {
        return GSON.fromJson(json, Message.class);
    }

    String toJson() {
        return GSON.toJson(this);
    }
}
