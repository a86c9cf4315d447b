package trivium.interop;

import java.security.Principal;
import java.util.Map;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.boot.web.context.WebServerInitializedEvent;
import org.springframework.context.event.EventListener;
import org.springframework.http.server.ServerHttpRequest;
import org.springframework.messaging.simp.broker.BrokerAvailabilityEvent;
import org.springframework.messaging.simp.config.MessageBrokerRegistry;
import org.springframework.web.socket.WebSocketHandler;
import org.springframework.web.socket.config.annotation.EnableWebSocketMessageBroker;
import org.springframework.web.socket.config.annotation.StompEndpointRegistry;
import org.springframework.web.socket.config.annotation.WebSocketMessageBrokerConfigurer;
import org.springframework.web.socket.server.support.DefaultHandshakeHandler;

/** Accepts WebSocket connections at {@code /ws?NAME}, and relays their STOMP frames to the broker. */
@SpringBootApplication
@EnableWebSocketMessageBroker
public class Relay implements WebSocketMessageBrokerConfigurer {
    @Value("${stomp.port}")
    private int stompPort;

    public static void main(String[] args) {
        SpringApplication.run(Relay.class, args);
    }

    @Override
    public void configureMessageBroker(MessageBrokerRegistry registry) {
        // Otherwise the end of a connection can overtake its last receipt on the way to the browser.
        registry.setPreservePublishOrder(true);
        registry.setApplicationDestinationPrefixes("/app")
                .enableStompBrokerRelay("/topic", "/queue", "/exchange")
                .setRelayPort(stompPort)
                .setUserDestinationBroadcast("/topic/unresolved-users")
                .setUserRegistryBroadcast("/topic/user-registry");
    }

    @Override
    public void registerStompEndpoints(StompEndpointRegistry registry) {
        registry.addEndpoint("/ws").setHandshakeHandler(new DefaultHandshakeHandler() {
            @Override
            protected Principal determineUser(
                    ServerHttpRequest request, WebSocketHandler handler, Map<String, Object> attributes) {
                return request.getURI()::getQuery;
            }
        });
    }

    @EventListener
    void onListening(WebServerInitializedEvent event) {
        System.out.println("listening " + event.getWebServer().getPort());
    }

    @EventListener
    void onBroker(BrokerAvailabilityEvent event) {
        System.out.println(event.isBrokerAvailable() ? "relaying" : "disconnected");
    }
}
